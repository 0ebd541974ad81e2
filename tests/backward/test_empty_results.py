"""A block never ends without results, or with old ones, and without a word. Nor does it nag."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx
from torchextractx.backward import BatchGrad, GradStats, extend, extensions

from .oracle import Net, check


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def step(model, *args):
    model(torch.randn(5, 3), *args).sum().backward()


@pytest.mark.parametrize("extension", [BatchGrad, GradStats])
def test_a_model_that_was_never_extended(extension):
    other = extend(mlp())
    with (
        pytest.raises(RuntimeError, match=r"Call extend\(model\)"),
        extensions(extension()),
    ):
        other(torch.randn(5, 3))
        step(mlp())


def test_a_model_that_was_extended_after_its_forward():
    model = mlp()
    loss = model(torch.randn(5, 3)).sum()
    extend(model)
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match="extend before the forward"):
        loss.backward()


def test_backward_after_the_block():
    model = extend(mlp())
    with extensions(BatchGrad()):
        loss = model(torch.randn(5, 3)).sum()
    with pytest.raises(RuntimeError, match="after the block had ended"):
        loss.backward()


@pytest.mark.parametrize("how", ["frozen", "inputs only", "functional"])
def test_a_backward_that_reaches_no_parameter(how):
    model, x = extend(mlp()), torch.randn(5, 3, requires_grad=True)
    model.requires_grad_(how != "frozen")
    values = {name: p.detach().requires_grad_() for name, p in model.named_parameters()}
    y = torch.func.functional_call(model, values, x) if how == "functional" else model(x)
    with pytest.raises(RuntimeError, match="trainable parameter"), extensions(BatchGrad()):
        y.sum().backward(inputs=[x] if how == "inputs only" else None)


def test_a_shallow_copy():
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match="no eager call"):
        step(copy.copy(extend(nn.Linear(3, 1))))


def test_a_module_that_was_added_after_extend():
    model = extend(mlp())
    model[2] = nn.Linear(4, 2)
    with extensions(BatchGrad()), pytest.warns(UserWarning, match=r"'2.weight'.*extend\(model\)"):
        step(model)
    model.zero_grad()
    check(model, torch.randn(5, 3))


def test_a_replaced_parameter_has_results():
    model, x = extend(nn.Linear(3, 1)), torch.randn(5, 3)
    model.weight = nn.Parameter(torch.randn(1, 3))
    with extensions(BatchGrad()):
        model(x).sum().backward()
    assert_close(model.weight.grad_batch[:, 0], x)


@pytest.mark.parametrize(
    ("between", "kept"),
    [
        (lambda model: None, True),
        (lambda model: model.zero_grad(set_to_none=False), False),
        (lambda model: model.heads[0].requires_grad_(False), False),
    ],
    ids=["same step", "zeroed", "frozen"],
)
def test_an_unused_parameter_keeps_its_result_only_as_long_as_its_gradient(between, kept):
    heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    model = extend(Net(lambda m, x, i: m.heads[i](x), heads=heads))
    with extensions(BatchGrad()):
        step(model, 0)
        between(model)
        step(model, 1)
    assert hasattr(heads[0].weight, "grad_batch") == kept


def test_grad_stats_of_a_model_in_eval_mode_without_a_context():
    model = extend(mlp().eval())
    with extensions(GradStats()), pytest.warns(UserWarning, match="nowhere to record"):
        step(model)
    tx.configure_null_context_behavior("silent")
    with extensions(GradStats()):
        step(model)


@pytest.mark.filterwarnings("error")
def test_correct_loops_are_silent():
    model, plain, x = extend(mlp()), mlp(), torch.randn(5, 3)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), extensions(BatchGrad()):  # a step that only evaluates
            model(x)
    with extensions(BatchGrad()):  # two networks, of which one is of interest
        step(plain)
        step(model)
    with extensions(BatchGrad()), extensions():  # switched off on purpose
        step(model)
    with extensions(BatchGrad()):
        loss = model(x).sum()
    with extensions(BatchGrad()):
        loss.backward()
