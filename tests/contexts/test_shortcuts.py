"""The shortcuts for writing and reading give what the general path gives."""

import random
import warnings

import pytest
import torch
from torch import nn

import torchextractx as tx
from torchextractx._contexts import reading, writing
from torchextractx._modes import eager

ODDITIES = [None, "ignore", "shape", "dtype", "detached", "op", "no_grad", "weight", "int"]
OTHER_DTYPES = (torch.bfloat16, torch.float64, torch.int64)


def random_step(seed):
    """Every result of a random block, or its error; the gradient; and the warnings."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Identity() for _ in range(3)])
    leaf, found = torch.randn(3, requires_grad=True), []

    # One oddity is enough for a shortcut to decline, and would hide any other.
    oddity = ODDITIES[seed % len(ODDITIES)]

    def mostly(what, usual, *others):
        return rng.choice(others) if what == oddity and rng.random() < 0.3 else usual

    def attempt(call, *args, **kwargs):
        try:
            found.append(call(*args, **kwargs))
        except ValueError as error:
            found.append(str(error))

    ops = {name: rng.choice([None, None, "sum", "mean", "max"]) for name in "ab"}
    shapes = {name: rng.choice([(), (), (1,), (3,)]) for name in "ab"}
    ignore = mostly("ignore", (), "loss/a", "metric/*")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tx.ExtraContext(model, ignore=ignore) as ctx:
            for _ in range(rng.choice([1, 4, 4, 8, 8, 8, 12, 800])):
                module, name, add = rng.choice(model), rng.choice("ab"), rng.choice("lmm")
                value = leaf.square().sum() * torch.randn(mostly("shape", shapes[name], (2,)))
                value = value.to(mostly("dtype", torch.float32, *OTHER_DTYPES))
                value = mostly("detached", value, value.detach())
                op = mostly("op", ops[name], None, "min")
                with torch.set_grad_enabled(mostly("no_grad", True, False)):
                    value = rng.choice([value, value * 2])
                    if add == "l":
                        tx.add_loss(module, name, value, op)
                    else:
                        weight = mostly("weight", None, 2) if op in (None, "mean") else None
                        name = mostly("int", name, "n[int]")
                        tx.add_metric(module, name, value, op, weight=weight)
                value.detach().zero_()
            attempt(ctx.get_metrics, rng.choice(["mean", "sum", "min"]))
            for read in rng.choices([ctx.get_losses, ctx.total_loss, ctx.pop_loss], k=2):
                attempt(read)
                losses = found[-1].values() if isinstance(found[-1], dict) else found[-1:]
                for loss in losses:
                    if getattr(loss, "requires_grad", False):
                        loss.sum().backward(retain_graph=True)
    messages = [result for result in found if isinstance(result, str)]
    values = [result for result in found if not isinstance(result, str)]
    return (values, leaf.grad), messages + [str(warning.message) for warning in caught]


def test_a_random_step_is_the_same_without_the_shortcuts(monkeypatch, pytestconfig):
    for seed in range(18 if pytestconfig.getoption("--device") else 270):
        values, messages = random_step(seed)
        with monkeypatch.context() as patch:
            patch.setattr(writing, "is_plain_eager", lambda: False)
            patch.setattr(reading, "_reduced_plainly", lambda *args: None)
            expected_values, expected_messages = random_step(seed)
        assert messages == expected_messages, f"seed {seed}"
        torch.testing.assert_close(values, expected_values, msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_usual_step_takes_the_shortcuts(dtype, monkeypatch):
    monkeypatch.delattr(eager, "record")
    monkeypatch.delattr(eager, "named_entries")
    model, leaf = nn.Identity(), torch.ones((), dtype=dtype, requires_grad=True)
    with tx.ExtraContext(model, ignore="output/*") as ctx:
        for scale in (1, 3):
            tx.add_loss(model, "z", scale * leaf)
            tx.get_context(model).add_metric("m", scale * leaf)
        ctx.total_loss({"z": 0.5}).backward()
        assert ctx.get_metrics() == {"m": 2}
    assert leaf.grad == 2
