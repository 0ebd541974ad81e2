"""Per-sample gradients from plain autograd on an unextended copy, one backward for each sample."""

import copy

import torch
from torch.testing import assert_close

from torchextractx.backward import (
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
    extend,
    extensions,
)


def everything():
    return extensions(BatchGrad(), BatchL2Grad(), SumGradSquared(), Variance())


def sample_losses(output):
    outputs = output if isinstance(output, tuple) else (output,)
    return sum((x.real * 1.3 + 0.2).sin().reshape(len(x), -1).sum(1) for x in outputs) / 3


def loop(model, losses):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = [torch.autograd.grad(loss, list(named.values()), retain_graph=True) for loss in losses]
    return {name: torch.stack([row[i].to_dense() for row in rows]) for i, name in enumerate(named)}


def assert_matches(model, expected):
    assert expected
    for name, rows in expected.items():
        p, squares = model.get_parameter(name), rows.abs().square()
        assert_close(p.grad.to_dense(), rows.sum(0))
        assert_close(p.grad_batch, rows)
        assert_close(p.batch_l2, squares.reshape(len(rows), -1).sum(1))
        assert_close(p.sum_grad_squared, squares.sum(0))
        assert_close(p.variance, rows.var(0, unbiased=False))


def check(model, *inputs, **kwargs):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.flatten_parameters()  # cuDNN warns of a copy's scattered weights
    torch.manual_seed(1)
    expected = loop(twin, sample_losses(twin(*inputs, **kwargs)))
    torch.manual_seed(1)
    loss = sample_losses(extend(model)(*inputs, **kwargs)).sum()
    with everything():
        loss.backward()
    assert_matches(model, expected)


class Net(torch.nn.Module):
    """A model from a function of (self, *inputs) and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
