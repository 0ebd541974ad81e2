"""The names in a tap's `calls=`. A function, its method and its operator have one name."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from torchextractx._torch.frames import constant_to_dynamo

Call: TypeAlias = str | Callable[..., Any]
Calls: TypeAlias = Call | Sequence[Call]

_NAMESPACES = (torch.nn.functional, torch, torch.Tensor, torch.linalg, torch.special, torch.fft)
_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "invert": "bitwise_not",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
}
_SPELLINGS = {
    f"__{prefix}{operator}__": name
    for operator, name in _OPERATORS.items()
    for prefix in ("", "r", "i")
}


@constant_to_dynamo
def name_of(function: Callable[..., Any]) -> str:
    spelling = function.__name__
    return _SPELLINGS.get(spelling) or spelling.strip("_")


@constant_to_dynamo
def writes_in_place(function: Callable[..., Any]) -> bool:
    """Whether `function` overwrites the values of its first argument."""
    spelling = function.__name__
    if spelling.startswith("__"):
        return spelling.startswith("__i") and spelling[3:-2] in _OPERATORS
    if not spelling.endswith("_") or spelling == "requires_grad_":
        return False
    # Those with this tag, such as `squeeze_`, change what a tensor is and none of its values.
    op = getattr(torch.ops.aten, spelling, None)
    return op is None or torch.Tag.inplace_view not in getattr(op, op.overloads()[0]).tags


def as_names(calls: Calls) -> tuple[str, ...]:
    listed: list[Any] = list(calls) if isinstance(calls, list | tuple | set) else [calls]
    if not listed:
        raise ValueError("tap got an empty list as calls=.")
    return tuple(sorted({name_of(_function_for(call)) for call in listed}))


@functools.cache
def _functions() -> dict[str, list[Callable[..., Any]]]:
    """Those of torch that work on tensors, by the names under which users know them."""
    found: dict[str, list[Callable[..., Any]]] = {}
    for namespace in _NAMESPACES:
        for name in dir(namespace):
            member = inspect.getattr_static(namespace, name, None)
            if inspect.isroutine(member) and hasattr(member, "__name__"):
                found.setdefault(name, []).append(member)
    return found


def _function_for(call: Call) -> Callable[..., Any]:
    functions = _functions()
    if not isinstance(call, str):
        if not any(call is known for each in functions.values() for known in each):
            raise TypeError(
                "tap: calls= takes a function of torch, such as F.softmax, or its name; got "
                f"{getattr(call, '__name__', type(call).__name__)!r}. Choose a module with `where`."
            )
        return call
    if call not in functions:
        (closest,) = difflib.get_close_matches(call.rpartition(".")[2].lower(), functions, 1, 0)
        raise ValueError(f"tap: torch has no function {call!r}. The closest is {closest!r}.")
    return functions[call][0]
