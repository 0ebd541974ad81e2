"""A layer whose recomputation must see the shared objects of its first pass."""

import contextlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import Layer, batch, close, gradients, with_twin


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


class Sensitive(nn.Linear):
    """Computes and saves something else in each scene."""

    def forward(self, x):
        ctx = tx.get_context(self)
        y = super().forward(x) * (ctx.get("gain", 2.0) if ctx.active else 0.5)
        tx.add_loss(self, "z", lambda: y.exp().mean())
        return y.sin()


SCENES = ["none", "open", "paused", "ignoring"]


@contextlib.contextmanager
def scene(name, model, gain):
    with contextlib.ExitStack() as stack:
        if name != "none":
            ignore = "loss/z" if name == "ignoring" else ()
            ctx = stack.enter_context(tx.ExtraContext(model, ignore=ignore))
            ctx["gain"] = gain
        if name == "paused":
            stack.enter_context(ctx.paused())
        yield tx.get_context(model)


def check_scenes(first, second, reentrant, prepare=lambda model: model):
    """The forward runs in one scene, and its backward in another."""
    (model, twin), x = with_twin(Sensitive(6, 6).eval()), batch(requires_grad=True)
    with scene(first, model, 3.0) as ctx:
        total = checkpoint(prepare(model), x, use_reentrant=reentrant).sum() + ctx.total_loss()
    with scene(second, model, 7.0) as ctx:
        total.backward()
        assert ctx.get_losses() == {}
    y = nn.Linear.forward(twin, x) * (0.5 if first == "none" else 3.0)
    (y.sin().sum() + (y.exp().mean() if first == "open" else 0)).backward()
    close(gradients(model), gradients(twin))
