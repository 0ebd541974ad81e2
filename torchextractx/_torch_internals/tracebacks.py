"""The private torch names that located tracebacks need."""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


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


def _example(variable: Any) -> Any:
    """The fake tensors for which one of Dynamo's variables stands."""
    state = vars(variable)
    if "_cache" in state:  # a lazy variable
        cache = state["_cache"]
        return cache.value if cache.vt is None else _example(cache.vt)
    if isinstance(state.get("items"), list):
        return [_example(item) for item in state["items"]]
    return state["proxy"].node.meta.get("example_value") if "proxy" in state else None


def traced_lines(error: BaseException) -> list[tuple[str, int]]:
    """The user's (file, line) stack, outermost first, that Dynamo was tracing when it raised."""
    return [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]


def is_compiled_call(frame: FrameType) -> bool:
    """Not the wrapper of `torch.compiler.disable`, which checkpointing passes through."""
    source = frame.f_globals.get("__name__")
    return source == "torch._dynamo.eval_frame" and frame.f_code.co_name == "compile_wrapper"


def is_control_flow(error: BaseException) -> bool:
    """Whether checkpointing or Dynamo raised `error` and expects to catch it by its type."""
    return any(
        cls.__name__ == "_StopRecomputationError" or cls.__module__.startswith("torch._dynamo")
        for cls in type(error).__mro__
    )
