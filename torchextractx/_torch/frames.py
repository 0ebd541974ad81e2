"""Python frames: which of ours Dynamo compiles, and which ones are running.

`torch.compiler.disable` would also forbid inlining, and importing it loads all of Dynamo. The
markers here can go once torch has a public decorator for "inline this, but never compile it alone".
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchextractx._torch.version import TORCH_VERSION, UPGRADE_ADVICE, find_in_torch

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])
is_dynamo_compiling: Callable[[], bool] = find_in_torch(
    "compiler.is_dynamo_compiling", getattr(torch._utils, "is_compiling", None), since=(2, 3)
)


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def inline_only(function: F, *, callees: bool = True) -> F:
    """Dynamo may inline `function`, but never compiles it as a frame of its own.

    Eager code between two graphs then calls it like any other eager code. With `callees`, the
    same goes for all that it calls.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def inline_methods(cls: C) -> C:
    """`inline_only` for each method and property that `cls` defines."""
    for function in functions_of(cls):
        inline_only(function)
    return cls


def functions_of(member: object) -> list[FunctionType]:
    """`member` if it is a function, or the methods and properties of a class."""
    items = vars(member).values() if isinstance(member, type) else [member]
    found = [item.fget if isinstance(item, property) else item for item in items]
    return [item for item in found if isinstance(item, FunctionType)]


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def opaque_to_dynamo(function: F) -> F:
    """Make a call of `function` a graph break, without importing Dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return inline_only(function)


def outputs_may_be_overwritten(value: Tensor) -> bool:
    """Whether `value`, fresh from a compiled graph, may lie in a CUDA graph's static memory."""
    return value.is_cuda and "torch._inductor.cudagraph_trees" in sys.modules


def is_called_from(module: str, function: str | None = None) -> bool:
    """A function is known by its code, so that it may be an alias or be defined elsewhere."""
    if function is None:
        return any(frame.f_globals.get("__name__") == module for frame in callers())
    if module not in sys.modules:
        return False
    found = getattr(sys.modules[module], function, None)
    if found is None:
        raise RuntimeError(
            f"torchextractx needs {module}.{function}, which torch {torch.__version__} lacks. "
            f"{UPGRADE_ADVICE}"
        )
    code = inspect.unwrap(found).__code__
    return any(frame.f_code is code for frame in callers())


def in_function_hidden_from_dynamo() -> bool:
    """Whether Dynamo is running the caller on fake tensors in place of tracing it, as it does
    under `allow_in_graph`. Older releases treat every built-in module that way."""
    return TORCH_VERSION >= (2, 5) and is_called_from("torch._dynamo.utils", "get_fake_value")


def is_saving_guards() -> bool:
    """Whether Dynamo is pickling the objects that a compiled function's guards look at."""
    saver = "torch._dynamo.guards", "pickle_guards_state"
    return TORCH_VERSION >= (2, 11) and is_called_from(*saver)


def is_known_true(condition: bool, *, guard: bool = True) -> bool:
    """`condition`, which may be symbolic in a trace. False if it depends on a tensor's data.

    Without `guard` it is also false if it could differ between runs of the graph.
    """
    may_be_symbolic = is_dynamo_compiling() or isinstance(condition, torch.SymBool)
    if not may_be_symbolic or TORCH_VERSION < (2, 8):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return guard_or_false(condition) if guard else statically_known_true(condition)
