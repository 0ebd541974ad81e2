"""Compiled observers give the rows and the blame of eager ones."""

import copy
import gc

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import Inner, check_row, router, sequences
from tests.helpers.random_models import by_plain_hooks, check_against, random_model, step
from tests.models import WIDTH, Script, batch, close
from torchextractx._store import tickets

pytestmark = pytest.mark.needs_torch(2, 11)


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_random_models(seed):
    model, x = nn.Sequential(random_model(seed, depth=1)), sequences().double()
    seen = by_plain_hooks(copy.deepcopy(model), x.detach().requires_grad_())
    tx.monitor(model, inputs=True)
    found = []
    for call in (model, compiled(lambda x: model(x * 1))):
        with tx.ExtraContext(model) as ctx:
            step(call, x * 1)
            found.append(ctx.get_stats())
    assert set(found[0]) == set(found[1])
    for key in [key for key in found[0] if "input" in key]:
        assert found[1][key].rms == pytest.approx(found[0][key].rms)
    check_against(found[1], seen)


@pytest.mark.parametrize("by_block", [False, True])
def test_a_shortcut_is_not_blamed_for_the_other_branch(by_block):
    def block(bad):
        middle = Script(lambda self, x: x + (x * 0).sqrt()) if bad else nn.Tanh()
        branch = nn.Sequential(nn.Linear(WIDTH, WIDTH), middle)
        return Script(lambda self, x: self.a(x) + self.b(x), a=branch, b=nn.Identity())

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), block(False), block(True))
    for part in model if by_block else [model]:
        part.compile(backend="aot_eager", fullgraph=True)
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        model(batch()).sum().backward()
        first = ctx.get_stats().first_nonfinite()
    assert first.key == "2.a.0/output.grad" and "backward of '2.a.1'" in first.advice


def test_the_gradient_at_an_argument_includes_a_loss_on_it():
    model = Script(lambda self, x: tx.add_loss(self, "pull", x.square().sum()) or x.sin())
    x = batch(requires_grad=True)
    with tx.monitor(model, inputs=True), tx.ExtraContext(model) as ctx:
        (compiled(lambda x: model(x) + x.exp())(x).sum() + ctx.total_loss()).backward()
        check_row(ctx.get_stats()["input.grad"], x.cos() + 2 * x)


def test_a_frozen_module_with_several_outputs():
    model, x = nn.Sequential(Inner(router)).requires_grad_(False), batch()
    logits = model[0].linear(x).requires_grad_()
    (logits * logits.softmax(-1)).sum().backward()
    with tx.tap(model, "0", gradients="h"), tx.ExtraContext(model) as ctx:
        torch.compile(lambda x: torch.mul(*model(x)), fullgraph=True)(x).sum().backward()
        close(ctx.get_gradients()["h"], [logits.grad])


def test_a_forward_without_a_backward_keeps_nothing():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    call = compiled(model)
    with tx.monitor(model), tx.ExtraContext(model):
        counts = []
        for _ in range(6):
            call(batch())
            gc.collect()
            counts.append(len(tickets.receivers))
    assert counts[-1] == counts[1]
