"""Small models that record, each with a twin path that returns the same terms by hand."""

import copy
import gc
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx

WIDTH = 6

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from torch")


class Layer(nn.Module):
    """`critic` is trained by the loss alone, and runs after the output has been computed."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.critic = nn.Linear(WIDTH, 1)

    def terms(self, x):
        y = x + self.mix(x).tanh()
        return y, self.critic(y).square().mean(), y.detach().abs().mean()

    def forward(self, x):
        y, aux, size = self.terms(x)
        tx.get_context(self).add_loss("aux", aux)
        tx.get_context(self).add_metric("size", size)
        return y


class Stack(nn.Module):
    def __init__(self, depth=2, layer=Layer, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.reentrant = reentrant

    def terms(self, x):
        losses, sizes = [], []
        for layer in self.layers:
            x, aux, size = layer.terms(x)
            losses.append(aux)
            sizes.append(size)
        return x, sum(losses), sum(sizes) / len(sizes)

    def forward(self, x):
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x)
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


class Script(nn.Module):
    """Its forward is `body(self, x)`."""

    def __init__(self, body, **children):
        super().__init__()
        self.body = body
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.body(self, x)


def batch(rows=4, **options):
    return torch.randn(rows, WIDTH, **options)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, **{"rtol": 1e-4, "atol": 1e-5, **tolerances})


def with_twin(model):
    return model, copy.deepcopy(model)


def check_step(model, twin, call=None, *, rows=4, forwards=1, backward_inside=True, device=None):
    """One step through `call` must give the values and gradients that `twin.terms` gives."""
    call = model if call is None else call
    inputs = [batch(rows, requires_grad=True, device=device) for _ in range(forwards)]
    model.zero_grad()
    twin.zero_grad()
    outputs, losses, sizes = zip(*map(twin.terms, inputs), strict=True)
    (sum(y.mean() for y in outputs) + 0.25 * sum(losses)).backward()
    with tx.ExtraContext(model) as ctx:
        objective = sum(call(x).mean() for x in inputs) + ctx.total_loss({"aux": 0.25})
        if backward_inside:
            objective.backward()
        close(ctx.get_losses(), {"aux": sum(losses)})
        close(ctx.get_metrics(), {"size": sum(sizes) / forwards})
    if not backward_inside:
        objective.backward()
    close(gradients(model), gradients(twin))


def plain(results):
    return {name: value.tolist() for name, value in results.items()}


def is_unbound(model):
    return not any("extra_context" in vars(module) for module in model.modules())


def calls_made(work):
    """How many function calls `work()` makes: a measure of time that is the same in every run."""
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(before)
    return events.count("call") + events.count("c_call")


def collect_garbage():
    """A device's autograd thread drops a backward pass just after that has returned. It has
    certainly done so once it has run another."""
    torch.ones(1, requires_grad=True).sum().backward()
    gc.collect()
