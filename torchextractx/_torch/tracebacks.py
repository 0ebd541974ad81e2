"""The private torch names that located tracebacks need.

They can go once torch says which module, with which arguments, a frame or a Dynamo error lies in.
"""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as _module

from torchextractx._torch.trees import Arguments as Arguments


class TracedTensor(NamedTuple):
    """What Dynamo still knows of a tensor after it has dropped the fake one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_nested: bool = False


def module_call(frame: FrameType) -> tuple[nn.Module, Arguments] | None:
    """The module and its arguments, if `frame` runs a module's `__call__` or traces one."""
    name, source = frame.f_code.co_name, frame.f_globals.get("__name__")
    if name == "_call_impl" and source == _module.__name__:
        local = frame.f_locals
        return local["self"], (local["args"], local["kwargs"])
    if name == "call_function" and source == "torch._dynamo.variables.nn_module":
        local = frame.f_locals
        module = local.get("mod")
        if isinstance(module, nn.Module):
            kwargs = {key: _example(value) for key, value in local["kwargs"].items()}
            return module, (tuple(map(_example, local["args"])), kwargs)
    return None


def _example(variable: object) -> object:
    """The fake tensors for which one of Dynamo's variables stands."""

    def field(name: str) -> Any:
        """Bypasses `__getattr__`, which would make a lazy variable trace its value."""
        try:
            return object.__getattribute__(variable, name)
        except AttributeError:
            return None

    if (cache := field("_cache")) is not None:
        return cache.value if cache.vt is None else _example(cache.vt)
    if isinstance(items := field("items"), list):
        return [_example(item) for item in items]
    example = None if (proxy := field("proxy")) is None else proxy.node.meta.get("example_value")
    if example is None and field("_size") is not None:  # later releases clear it after a failure
        return TracedTensor(field("_size"), field("dtype"), field("device"))
    return example


def traced_lines(error: BaseException) -> list[tuple[str, int]]:
    """The user's (file, line) stack, outermost first, that Dynamo was tracing when it raised."""
    return [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]


def is_compiled_call(frame: FrameType) -> bool:
    """Whether `frame` enters compiled code.

    The wrapper of `torch.compiler.disable` lies in the same file, and every checkpoint passes
    through it, so the function's name matters too.
    """
    source = frame.f_globals.get("__name__")
    return source == "torch._dynamo.eval_frame" and frame.f_code.co_name == "compile_wrapper"


def is_control_flow(error: BaseException) -> bool:
    """Whether checkpointing or Dynamo raised `error` and expects to catch it by its type."""
    return any(
        cls.__name__ == "_StopRecomputationError" or cls.__module__.startswith("torch._dynamo")
        for cls in type(error).__mro__
    )
