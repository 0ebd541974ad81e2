"""The checks of `python -m torchextractx`: each feature against a twin that works by hand."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from torchextractx._torch.version import TORCH_VERSION

FEATURES = ("losses, metrics and outputs", "taps, gradients and a monitor", "injected losses")
WAYS = {"no checkpoint": None, "non-reentrant checkpoint": False, "reentrant checkpoint": True}

_close = functools.partial(torch.testing.assert_close, rtol=2e-3, atol=1e-4, check_device=False)


class _Layer(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x).tanh() * tx.get_context(self).get("gain", 1.0)
        tx.add_loss(self, "aux", y.square().mean())
        tx.add_metric(self, "size", y.abs().mean())
        tx.add_output(self, "hidden", y.detach())
        return y


class _Square(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x


class _Model(nn.Module):
    def __init__(self, reentrant: bool | None) -> None:
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList([_Layer(4, 4), _Layer(4, 4)]), reentrant

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            plain = self.reentrant is None
            x = layer(x) if plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


def _by_hand(twin: _Model, x: Tensor, gain: float) -> list[Tensor]:
    """Runs the step, and returns each layer's output with its gradient."""
    outputs = []
    for layer in twin.layers:
        x = nn.functional.linear(x, *layer.parameters()).tanh() * gain
        x.retain_grad()
        outputs.append(x)
    (x.sin().sum() + 0.5 * torch.stack(outputs).square().mean((1, 2)).sum()).backward()
    return outputs


def _check_feature(feature: str, way: str, device: torch.device, backend: str | None) -> None:
    """Raises if a value or a gradient differs from the twin's."""
    torch.manual_seed(0)
    twin, x = _Model(WAYS[way]), torch.randn(3, 4, requires_grad=True)
    model = copy.deepcopy(twin).to(device)
    records, observes = feature == FEATURES[0], feature == FEATURES[1]
    # Before torch 2.8, a recomputation sees the shared objects as they are by then.
    gain = 2.0 if records and TORCH_VERSION >= (2, 8) else 1.0
    outputs, call = _by_hand(twin, x, gain), _compiled(model, backend)
    x = x.detach().to(device).requires_grad_()
    if observes:
        tx.tap(model, "layers.?", metrics={"top": lambda m, args, y: y.max()}, gradients="dy")
        tx.monitor(model, "layers.?")
    if records or observes:
        with tx.ExtraContext(model) as ctx:
            ctx["gain"] = gain
            objective = call(x).sin().sum() + ctx.total_loss({"aux": 0.5})
            ctx["gain"] = 1.0
            objective.backward()
            _close(ctx.get_losses()["aux"], sum(y.square().mean() for y in outputs))
            _close(ctx.get_metrics()["size"], torch.stack(outputs).abs().mean())
            _close(ctx.get_outputs()["hidden"], torch.stack(outputs))
            if observes:
                _check_observed(ctx, outputs)
    else:
        tx.inject_losses(model, {"aux": 0.5})
        with tx.ExtraContext(model):
            y = call(x)
        y.sin().sum().backward()
    _close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def _check_observed(ctx: tx.ExtraContext, outputs: list[Any]) -> None:
    _close(ctx.get_metrics()["top"], torch.stack([y.max() for y in outputs]).mean())
    _close(ctx.get_gradients()["dy"], [y.grad for y in outputs])
    stats = ctx.get_stats()
    for name, value in {"output": outputs[0], "output.grad": outputs[0].grad}.items():
        _close(stats[f"layers.0/{name}"].rms, value.square().mean().sqrt().item())


def _check_float16(device: torch.device, backend: str | None) -> None:
    """A compiler keeps a float16 value in float32 inside a kernel, where it does not overflow."""
    model = nn.Sequential(_Square(), nn.Identity())
    x = torch.tensor([1e-5, 1.0, 300.0, -400.0], dtype=torch.float16, device=device)
    with tx.monitor(model, "0"), tx.ExtraContext(model) as ctx:
        _compiled(model, backend)(x)
        row = ctx.get_stats()["0/output"]
    _close((row.nonfinite, row.zeros, row.absmax), (2, 0.25, 1.0))


def _check_layers(device: torch.device, backend: str | None) -> None:
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Conv1d(4, 4, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2))
    model, x = copy.deepcopy(twin).to(device), torch.randn(3, 4, 8)
    other: Any = _compiled(model, backend)
    tx.compare(twin, other, lambda m: m(x), lambda m: m(x.to(device))).assert_close()


# Each raises if its result on the device, with the backend or uncompiled, is not the right one.
CHECKS: dict[str, Callable[[torch.device, str | None], None]] = {
    f"{feature}, {way}": functools.partial(_check_feature, feature, way)
    for feature in FEATURES
    for way in WAYS
} | {"statistics in float16": _check_float16}
if TORCH_VERSION >= (2, 11):
    CHECKS["torch's own layers, by compare"] = _check_layers


def _compiled(model: nn.Module, backend: str | None) -> Callable[[Tensor], Tensor]:
    if backend is None:
        return model
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


def obstacle_to_compiling(device: torch.device, backend: str) -> str | None:
    """Why this machine cannot run the compiled checks, if it cannot."""
    if TORCH_VERSION < (2, 11):
        return "recording inside a graph needs torch 2.11"
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ValueError(f"torch.compile has no backend {backend!r}")
    x = torch.ones(2, device=device, requires_grad=True)
    try:
        torch.compile(lambda x: x.sin().sum(), backend=backend, fullgraph=True)(x).backward()
    except Exception as error:
        return f"torch.compile fails by itself here, with {type(error).__name__}"
    return None
