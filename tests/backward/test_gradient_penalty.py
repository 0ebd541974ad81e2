"""`autograd.grad(..., create_graph=True)` builds a loss. Extensions describe the backward after."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx
from torchextractx.backward import BatchGrad, GradStats, extend, extensions


def critic():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def penalty(score, x):
    return torch.autograd.grad(score.sum(), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("with_score", [False, True])
def test_grad_stats_are_those_of_the_whole_loss(inside, with_score):
    def objective(score):
        return penalty(score, x) + (3 * score.sum() if with_score else 0)

    model, x = critic(), torch.randn(5, 3, requires_grad=True)
    outputs = [first := model[0](x), second := model[1](first), model[2](second)]
    grads = torch.autograd.grad(objective(outputs[2]), outputs, allow_unused=True)
    expected = {f"{i}/grad_norm": g.norm() for i, g in enumerate(grads) if g is not None}
    if with_score:
        expected["grad_norm"] = expected["2/grad_norm"]
    with tx.ExtraContext(extend(model)) as ctx:
        with extensions(GradStats()) if inside else contextlib.nullcontext():
            loss = objective(model(x))
            with contextlib.nullcontext() if inside else extensions(GradStats()):
                loss.backward()
        assert_close(ctx.get_metrics(by_module=True), expected)


def test_per_sample_gradients_refuse_a_penalty():
    model, x = critic(), torch.randn(5, 3, requires_grad=True)
    with extensions(BatchGrad()):
        score = extend(model)(x)
        loss = score.sum() + penalty(score, x)
        with pytest.raises(RuntimeError, match="a gradient penalty"):
            loss.backward()
        with pytest.raises(RuntimeError, match=r"'2.weight': its whole gradient comes from"):
            penalty(model(x), x).backward()


def test_grad_stats_needs_no_saved_activations():
    model = extend(critic())
    with tx.ExtraContext(model) as ctx, extensions(GradStats()):
        score = model(torch.randn(4, 3)).sum()
        score.backward(retain_graph=True)
        (2 * score).backward()
        assert ctx.get_metrics(by_module=True)["2/grad_norm"].item() == pytest.approx((2 + 4) / 2)
