"""Models and checks for taps, injection and layer logging."""

from torch import nn

import torchextractx as tx
from tests.models import batch, close, gradients


def energy(module, args, output):
    return output.square().mean()


class Block(nn.Module):
    """Knows nothing of the package."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, x, *, gain=1.0):
        return x + gain * self.inner(x).tanh()


def foreign_model(depth=2):
    return nn.Sequential(*[Block() for _ in range(depth)])


def check_tapped_step(model, twin, call, tapped=None, backward_inside=True):
    """`energy` must be tapped as "e" onto `inner` of the blocks with these indices."""
    x = hidden = batch(requires_grad=True)
    expected = {}
    for index, block in enumerate(twin):
        if tapped is None or index in tapped:
            expected[f"{index}.inner/e"] = block.inner(hidden).square().mean()
        hidden = block(hidden)
    (hidden.mean() + sum(expected.values())).backward()
    with tx.ExtraContext(model) as ctx:
        total = call(x).mean() + ctx.total_loss()
        if backward_inside:
            total.backward()
        close(ctx.get_losses(by_module=True), expected)
    if not backward_inside:
        total.backward()
    close(gradients(model), gradients(twin))


def check_injected_step(model, twin, call=None, weight=0.5, factor=1.0, backward_inside=True):
    x = batch(requires_grad=True)
    y, aux, size = twin.terms(x)
    (factor * (y.mean() + weight * aux)).backward()
    with tx.ExtraContext(model) as ctx:
        total = factor * ((model if call is None else call)(x).mean() + ctx.total_loss())
        if backward_inside:
            total.backward()
        close((ctx.get_losses(), ctx.get_metrics()), ({"aux": aux}, {"size": size}))
        assert not ctx.total_loss().requires_grad
    if not backward_inside:
        total.backward()
    close(gradients(model), gradients(twin))


class Logs(nn.Module, tx.LoggingMixin):
    def forward(self, x):
        self.log(x=x, scale=2)
        return x.sin()
