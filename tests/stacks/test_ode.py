"""A loss in the dynamics of a neural ODE, whose adjoint solver runs them again in backward."""

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.models import Layer, batch, close, gradients, with_twin

torchdiffeq = pytest.importorskip("torchdiffeq")

STEPS = 20


class Dynamics(nn.Module):
    """The loss is integrated as one more part of the state."""

    def __init__(self, layer):
        super().__init__()
        self.wrapped = tx.with_extras(layer)

    def forward(self, time, state):
        slope, extras = self.wrapped(state[0])
        return slope, extras.losses["aux"]


def solve(dynamics, state, **options):
    times, steps = torch.tensor([0.0, 1.0]), {"step_size": 1 / STEPS}
    return torchdiffeq.odeint_adjoint(
        dynamics, state, times, method="rk4", options=steps, **options
    )


def test_with_extras_agrees_with_a_python_loop():
    (layer, twin), x = with_twin(Layer()), batch()
    ys, losses = solve(Dynamics(layer), (x, torch.zeros(())))
    (ys[-1].sum() + losses[-1]).backward()

    y, total, h = x, 0, 1 / STEPS
    for _ in range(STEPS):
        stages = [twin.terms(y)]
        for step in (h / 2, h / 2, h):
            stages.append(twin.terms(y + step * stages[-1][0]))
        for weight, (slope, aux, _) in zip((1, 2, 2, 1), stages, strict=True):
            y, total = y + h * weight / 6 * slope, total + h * weight / 6 * aux
    (y.sum() + total).backward()
    close(losses[-1], total)
    close(gradients(layer), gradients(twin), rtol=1e-3, atol=1e-3)


def test_the_error_without_it_points_to_with_extras():
    layer = Layer()
    with tx.ExtraContext(layer) as ctx, pytest.raises(RuntimeError, match="with_extras"):
        ys = solve(lambda time, y: layer(y), batch(), adjoint_params=tuple(layer.parameters()))
        (ys.sum() + ctx.total_loss()).backward()
