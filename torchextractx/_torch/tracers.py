"""FX, export, the JIT tracer and the `torch.func` transforms.

Torch has no one public way to ask whether some tracer or transform is running, or has wrapped a
tensor. Each name here can go once its question has a public answer in all releases that we support.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
from torch import Tensor, fx

from torchextractx._torch.frames import F, callers, constant_to_dynamo, is_dynamo_compiling
from torchextractx._torch.trees import pytree
from torchextractx._torch.version import TORCH_VERSION, find_in_torch

# `FX_STATE[FX_RUNNING]` is true while any thread may be under an FX tracer. It is read inline.
FX_STATE: dict[str, Any] = vars(fx._symbolic_trace)
FX_RUNNING = "CURRENT_PATCHER" if "CURRENT_PATCHER" in FX_STATE else "_is_fx_tracing_flag"
if FX_RUNNING not in FX_STATE:
    FX_STATE = {FX_RUNNING: True}  # slower, since each call then searches the stack, but right
_is_exporting = find_in_torch("compiler.is_exporting", lambda: False, since=(2, 7))
dispatch_modes = torch._C._len_torch_dispatch_stack
jit_tracing = torch._C._is_tracing
transforms_active = torch._C._are_functorch_transforms_active
_functorch: Any = torch._C._functorch


def fx_tracer() -> fx.Tracer | None:
    """The FX tracer that this thread runs under."""
    if FX_STATE[FX_RUNNING]:
        for frame in callers():
            if frame.f_code.co_name == "trace" and frame.f_globals is vars(fx._symbolic_trace):
                return frame.f_locals["self"]
    return None


def is_make_fx(tracer: object) -> bool:
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxy_tensor is not None and isinstance(tracer, proxy_tensor.PythonKeyTracer)


def current_trace() -> object | None:
    """An object that stands for the running trace, whose tensors must not outlive it."""
    tracer = fx_tracer()
    if tracer is not None:
        return tracer
    if jit_tracing():
        return torch._C._get_tracing_state()
    for index in reversed(range(dispatch_modes())):
        mode = torch._C._get_dispatch_stack_at(index)
        if type(mode).__name__ in ("FakeTensorMode", "FunctionalTensorMode"):
            return mode
    return None


@constant_to_dynamo
def is_exporting() -> bool:
    """Torch 2.11 traces its own function of this name as True, in any compilation."""
    return _is_exporting()


def transform_level() -> int:
    """How many `torch.func` transforms are running."""
    return _functorch.current_level() if transforms_active() else 0


def transforms_of(value: Tensor, above: int) -> list[str]:
    """The transforms deeper than level `above` that wrap `value`: "vmap", or "grad" for others."""
    found = []
    while _functorch.maybe_get_level(value) > above:
        found.append("vmap" if _functorch.is_batchedtensor(value) else "grad")
        value = _functorch.get_unwrapped(value)
    return found


def outside_functionalize(value: Tensor, above: int) -> Tensor:
    """A new tensor without the wrappers of `functionalize`, which hide its gradient for good."""
    while _functorch.maybe_get_level(value) > above and _functorch.is_functionaltensor(value):
        value = _functorch.get_unwrapped(value)
    return value


def is_fake(value: Tensor) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def functional_mode() -> type:
    """The dispatch mode under which AOTAutograd sees an op."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def keep_through_dead_code_elimination(function: F) -> F:
    if hasattr(fx.node, "has_side_effect"):
        fx.node.has_side_effect(function)
    else:  # torch 2.0
        fx.node._side_effectful_functions.add(function)
    return function


def return_plain_output(graph: fx.Graph, output: fx.node.Argument) -> fx.node.Argument:
    """`output` with its structure spelled out, for a graph that used to unflatten it on return."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None or info.out_spec is None:
        return output
    graph._codegen = copy.copy(graph._codegen)
    pair = pytree.tree_flatten((0, 0))[1]
    graph._codegen.pytree_info = info._replace(out_spec=pair)  # type: ignore[attr-defined]
    return pytree.tree_unflatten(
        list(output) if isinstance(output, list | tuple) else [output], info.out_spec
    )


def can_read_values(value: Tensor) -> bool:
    """Whether `value` holds real numbers, and not a tracer's or a transform's placeholders."""
    if is_dynamo_compiling() or transforms_active() or value.is_meta:
        return False
    return current_trace() is None and not is_fake(value)


def assert_when_run(condition: Tensor, message: str) -> bool:
    """Have the graph that is being traced check `condition`. False where it cannot."""
    if not is_dynamo_compiling() and (transforms_active() or TORCH_VERSION < (2, 1)):
        return False
    torch._assert_async(condition, message)
    return True
