"""A layer whose recomputation must see the shared objects of its first pass."""

import torch

import torchextractx as tx
from tests.models import Layer, batch, gradients


class Relay(Layer):
    """Scales by what the layer before it shared, and only if there is a context."""

    def forward(self, x):
        ctx = tx.get_context(self)
        y = self.mix(x) * ctx.pop("gain", 1.0)
        if ctx.active:
            self.extra_context.put("gain", y.detach().abs().mean() + 2)
            ctx.add_metric("calls", 1, "sum")
            ctx.add_hook("h", print)
            ctx.log("ran")
        return y.sin()


def relay_gradients(model, call, backward_inside):
    torch.manual_seed(1)
    lines = []
    with tx.ExtraContext(model, logger=lines.append) as ctx:
        ctx.put("gain", 3.0)
        total = call(batch(requires_grad=True)).sum()
        last = ctx["gain"]
        if backward_inside:
            total.backward()
        assert ctx["gain"] is last
        assert (ctx.get_metrics()["calls"], len(ctx.hooks["h"])) == (3, 3)
    if not backward_inside:
        total.backward()
    assert lines == ["ran"] * 3
    return gradients(model)
