"""Training loops with several passes, each checked against a twin. `prepare` may compile them."""

import contextlib
import random

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.models import Layer, Stack, batch, close, gradients, with_twin


class Gate(nn.Module):
    """Its graph saves no tensor, so torch cannot object to a second backward."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(()))

    def forward(self, x):
        tx.add_loss(self, "open", self.gate.sum())
        return x * self.gate


class Averaged(Layer):
    """A mean shows a term that should not count, which a sum's gradient would hide."""

    def forward(self, x):
        y, aux, _ = self.terms(x)
        tx.add_loss(self, "aux", aux, "mean")
        return y


def filled(model):
    pairs = zip(model.parameters(), gradients(model), strict=True)
    return [torch.zeros_like(p) if gradient is None else gradient for p, gradient in pairs]


def check_random_passes(seed, prepare=lambda model: model, checkpoints=(None, False, True)):
    rng = random.Random(seed)
    model, twin = with_twin(Stack(3, Averaged, rng.choice(checkpoints)))
    call = prepare(model)
    # What the twin has recorded, as (layer, value, gradients on), and what has not been popped.
    recorded, waiting, objective, expected = [], [], 0, 0

    def mean(terms):
        counted = [value for _, value, on in terms if on] or [value for _, value, _ in terms]
        return sum(counted) / len(counted) if counted else torch.zeros(())

    def pop(layer):
        taken = [term for term in waiting if layer in (None, term[0])]
        waiting[:] = [term for term in waiting if layer not in (None, term[0])]
        within = None if layer is None else model.layers[layer]
        return ctx.pop_loss({"aux": 0.5} if recorded else None, within=within), 0.5 * mean(taken)

    with tx.ExtraContext(model) as ctx:
        for _ in range(rng.randint(2, 4)):
            for index in range(rng.randint(1, 3)):
                on = index == 0 or rng.random() < 0.5
                paused = rng.choice([[], [], [0], [1, 2], [0, 1, 2]])
                modules = [model.layers[i] for i in paused] if len(paused) < 3 else []
                x = hidden = batch(requires_grad=True)
                pause = ctx.paused(*modules) if paused else contextlib.nullcontext()
                with torch.set_grad_enabled(on), pause:
                    output = call(x)
                    for layer, part in enumerate(twin.layers):
                        hidden, aux, _ = part.terms(hidden)
                        terms = [] if layer in paused else [(layer, aux, on)]
                        recorded += terms
                        waiting += terms
                objective, expected = objective + output.mean(), expected + hidden.mean()
            close(ctx.total_loss(), mean(waiting))
            for layer in [*rng.sample(range(3), rng.randint(0, 2)), None]:
                ours, theirs = pop(layer)
                objective, expected = objective + ours.square(), expected + theirs.square()
            close(objective, expected)
            torch.autograd.backward([objective, expected])
            close(filled(model), filled(twin))
            objective = expected = 0
        close(ctx.get_losses(), {"aux": mean(recorded)} if recorded else {})
        assert len(ctx.losses.get("aux", ())) == len(recorded)


def check_gan(reentrant, prepare=lambda model: model):
    nets, twins = with_twin(nn.ModuleList(Stack(3, reentrant=reentrant) for _ in range(2)))
    (generator, critic), calls = nets, [prepare(net) for net in nets]
    for _ in range(3):
        noise, real = batch(requires_grad=True), batch(requires_grad=True)
        with tx.ExtraContext(nets) as ctx:
            fake = calls[0](noise)
            (calls[1](real).mean() + ctx.pop_loss({"aux": 0.5}, within=critic)).backward()
            with ctx.paused(critic):
                score = calls[1](fake).mean()
            (score + ctx.pop_loss(within=generator)).backward()
        y, penalty, _ = twins[1].terms(real)
        fake, own, _ = twins[0].terms(noise)
        (y.mean() + 0.5 * penalty + twins[1].terms(fake)[0].mean() + own).backward()
        close(filled(nets), filled(twins))


def check_report(model, twin, call=None):
    def flat(loss):
        found = torch.autograd.grad(
            loss, list(twin.parameters()), retain_graph=True, allow_unused=True
        )
        pairs = zip(twin.parameters(), found, strict=True)
        return torch.cat([(torch.zeros_like(p) if g is None else g).flatten() for p, g in pairs])

    for reports in (False, True, True):  # a compiled backward is tuned for its first use
        x = batch()
        y, aux, _ = twin.terms(x)
        main, side = flat(y.square().mean()), flat(0.5 * aux)
        with tx.ExtraContext(model) as ctx:
            loss = (call or model)(x).square().mean()
            if reports:
                row = ctx.gradient_report(loss, {"aux": 0.5})["aux"]
                want = (
                    side.norm(),
                    side.norm() / main.norm(),
                    torch.cosine_similarity(side, main, 0),
                )
                assert row == pytest.approx([float(value) for value in want], abs=1e-4)
            (loss + ctx.total_loss()).backward()
        (y.square().mean() + aux).backward()
        close(gradients(model), gradients(twin))
