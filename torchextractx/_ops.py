"""The custom ops that mark recorded values in a traced graph.

Each returns a copy of its value and has no effect. What records is the use of that copy: under
Dynamo it leaves the graph as an output. Saved programs hold these schemas, so they may only gain
trailing arguments with defaults.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._torch_internals import TORCH_VERSION, lowering_modes

SCHEMAS = {
    "loss": "add_loss(Tensor value, str name, str? op=None) -> Tensor",
    "metric": "add_metric(Tensor value, str name, str? op=None, Tensor? weight=None) -> Tensor",
    "output": "add_output(Tensor value, str name, str? op=None) -> Tensor",
}

_library = torch.library.Library("torchextractx", "DEF")


def mark(kind: str, value: Any, name: str, op: str | None, weight: Any = None) -> Tensor:
    """Pass `value` through the op of its kind."""
    if kind == "loss":
        return torch.ops.torchextractx.add_loss.default(value, name, op)
    if kind == "metric":
        return torch.ops.torchextractx.add_metric.default(value, name, op, weight)
    return torch.ops.torchextractx.add_output.default(value, name, op)


def _copy(value: Tensor, *labels: object) -> Tensor:
    return value.clone()


def _fake(value: Tensor, *labels: object) -> Tensor:
    return torch.empty_like(value)


def _count_inputs(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.labels = len(inputs) - 1


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return (gradient, *[None] * ctx.labels)


def _dissolve(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """Become a plain copy below Dynamo: a backend cannot fuse across an op it does not know."""
    with mode:
        return args[0].clone()


def _register(kind: str) -> None:
    _library.define(SCHEMAS[kind])
    if TORCH_VERSION < (2, 5):  # before the registration functions below
        _library.impl(f"add_{kind}", _copy, "CompositeImplicitAutograd")
        return
    op = getattr(torch.ops.torchextractx, f"add_{kind}").default

    def batched(info: Any, in_dims: Any, *args: Any) -> tuple[Tensor, int | None]:
        return op(*args), in_dims[0]

    _library.impl(op, _copy, "CompositeExplicitAutograd")
    torch.library.register_fake(op, _fake, lib=_library)
    torch.library.register_autograd(op, _backward, setup_context=_count_inputs, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    for mode in lowering_modes():
        torch.library.register_torch_dispatch(op, mode, _dissolve, lib=_library)


for _kind in SCHEMAS:
    _register(_kind)
