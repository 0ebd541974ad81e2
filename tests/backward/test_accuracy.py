"""In float32 the statistics are as good as those of per-sample gradients built by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx
from torchextractx.backward import BatchL2Grad, GradStats, Variance, extend, extensions

from .oracle import Net, loop


def run(model, x, grad, extension):
    """Runs `model` in float32, and returns its per-sample gradients in float64."""
    model, grad = model.float(), grad.float()
    x = x.float() if x.is_floating_point() else x
    twin = copy.deepcopy(model).double()
    weighted = twin(x.double() if x.is_floating_point() else x) * grad
    with extensions(extension):
        extend(model)(x).backward(grad)
    return loop(twin, weighted.flatten(1).sum(1))


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def near(centre, *shape):
    return centre * (1 + 1e-3 * torch.randn(shape))


def one_common_word():
    return torch.stack([torch.randint(3, (32,)), torch.full((32,), 4)], 1)


def same_words():
    return torch.tensor([[1, 3]]).expand(32, 2)


AGREEING = {
    "linear": lambda: (nn.Linear(3, 2), near(100, 32, 3)),
    "sequence": lambda: (nn.Linear(3, 2), near(100, 32, 4, 3)),
    "convolution": lambda: (nn.Conv1d(2, 3, 2), near(100, 32, 2, 4)),
    "embedding": lambda: (nn.Embedding(5, 3), one_common_word()),
    "tied": lambda: (tied(), same_words()),
    "rerun": lambda: (nn.PReLU(3), near(-100, 32, 3)),
    "scalar": lambda: (Net(lambda m, x: x * m.w, w=nn.Parameter(torch.ones(()))), near(9, 32, 3)),
}


@pytest.mark.parametrize("case", AGREEING)
def test_variance_of_samples_that_nearly_agree(case):
    model, x = AGREEING[case]()
    for name, rows in run(model, x, near(1, *model(x).shape), Variance()).items():
        expected = rows.var(0, unbiased=False).float()
        assert_close(model.get_parameter(name).variance, expected, rtol=1e-3, atol=0)


def test_variance_where_only_some_rows_agree():
    model, grad = nn.Linear(3, 4), torch.randn(32, 4)
    grad[:, 2] = near(1, 32)
    rows = run(model, near(100, 32, 3), grad, Variance())["weight"]
    assert_close(model.weight.variance, rows.var(0, unbiased=False).float(), rtol=1e-3, atol=0)


def test_variance_under_autocast_does_not_rest_on_the_rounded_sum():
    model, x = extend(nn.Linear(8, 1).float()), (2 + torch.randn(64, 8)).bfloat16().float()
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    with extensions(Variance()):
        y.sum().backward()
    assert_close(model.weight.variance[0], x.var(0, unbiased=False), rtol=1e-5, atol=0)


LARGE = {
    "rerun": lambda: (Net(lambda m, x: x @ m.w, w=nn.Parameter(torch.zeros(768, 2048))), (2, 768)),
    "convolution": lambda: (nn.Conv1d(768, 2048, 1), (2, 768, 1)),
    "wide": lambda: (nn.Linear(1 << 21, 1), (2, 1 << 21)),
    "long": lambda: (nn.Linear(512, 2048), (1, 1025, 512)),
}


@pytest.mark.parametrize("case", LARGE)
def test_batch_l2_of_large_layers(case):
    model, shape = LARGE[case]()
    x = torch.randn(shape) ** 3
    for name, rows in run(model, x, torch.randn(model(x).shape) ** 3, BatchL2Grad()).items():
        expected = rows.square().flatten(1).sum(1).float()
        assert_close(model.get_parameter(name).batch_l2, expected, rtol=2e-6, atol=0)


def test_batch_l2_of_positions_that_cancel():
    model, grad = nn.Linear(8, 8, bias=False), torch.randn(4, 3, 8)
    grad[1:] -= grad[1:].mean(1, keepdim=True)  # as behind a softmax over the positions
    rows = run(model, near(100, 4, 3, 8), grad, BatchL2Grad())["weight"]
    assert_close(model.weight.batch_l2, rows.square().sum((1, 2)).float(), rtol=1e-3, atol=0)


def test_grad_norm_of_a_large_output():
    model, grad = extend(nn.Tanh()), (torch.randn(1 << 22) ** 3).float()
    with tx.ExtraContext(model) as ctx, extensions(GradStats()):
        model(torch.zeros_like(grad, requires_grad=True)).backward(grad)
        assert_close(
            ctx.get_metrics()["grad_norm"], grad.double().norm().float(), rtol=2e-6, atol=0
        )
