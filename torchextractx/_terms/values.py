"""From a value as the user gave it to the tensor that a term holds. Dynamo traces this too."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any, SupportsFloat, TypeAlias, cast

# Dynamo guards on `torch.float32` in each graph, but not on a name that is imported from it.
import torch
from torch import Tensor, float32, is_grad_enabled, strided
from torch.nn import Module

from torchextractx._torch.distributed import global_value, is_dtensor
from torchextractx._torch.frames import is_dynamo_compiling, is_known_true

# A tensor, a number or a NumPy array.
Value: TypeAlias = Tensor | SupportsFloat
LazyValue: TypeAlias = Value | Callable[[], Value]

HALF_DTYPES = (torch.float16, torch.bfloat16)
NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)

# From here on float32 cannot tell whole numbers apart, and below the other it runs out of digits.
FLOAT32_EXACT_BELOW = 2.0**24
_FLOAT32_SMALLEST = 2.0**-126


def is_numeric(value: object) -> bool:
    if isinstance(value, (Tensor, *NUMBERS, Real)):
        return True
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, (numpy.ndarray, numpy.generic)):
        return False
    return is_dynamo_compiling() or cast(Any, value).dtype.kind in "biufc"


def is_lazy(value: object) -> bool:
    """Whether `value` is a function that computes the value. A module or a class is a mistake."""
    return not isinstance(value, (Tensor, Module, type)) and callable(value)


def evaluated(value: LazyValue) -> Value:
    return cast(Callable[[], Value], value)() if is_lazy(value) else cast(Value, value)


def default_float() -> torch.dtype:
    """The default dtype, but never half precision, which Lightning's `bf16-true` makes it."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def as_tensor(value: Value) -> Tensor:
    """A plain tensor for any checked value. A DTensor gives its global value.

    Numbers and arrays go to the CPU, whatever the default device: not all have float64.
    """
    if isinstance(value, Tensor):
        return global_value(value) if is_dtensor(value) else value
    if isinstance(value, bool):
        return torch.full((), value, device="cpu")
    if not isinstance(value, NUMBERS) and hasattr(value, "dtype"):
        return torch.as_tensor(cast(Any, value).copy(), device="cpu")
    number = cast(float, value) if isinstance(value, NUMBERS) else float(value)
    whole = isinstance(number, (int, torch.SymInt))
    if whole and is_known_true(abs(number) >= 2**63, guard=False):
        whole, number = False, float(number)
    dtype = torch.int64 if whole else _dtype_that_keeps(number)
    if not is_dynamo_compiling() and type(number) in (int, float):
        return torch.full((), number, dtype=dtype, device="cpu")
    # Dynamo keeps a changing number symbolic through arithmetic, but not through a constructor.
    return torch.zeros((), dtype=dtype, device="cpu") + number


def _dtype_that_keeps(number: float) -> torch.dtype:
    size = abs(number)
    if is_known_true(size >= FLOAT32_EXACT_BELOW):
        return default_float() if is_known_true(size == math.inf, guard=False) else torch.float64
    is_tiny = is_known_true(size < _FLOAT32_SMALLEST, guard=False) and is_known_true(size > 0)
    return torch.float64 if is_tiny else default_float()


def snapshot(kind: str, value: Tensor, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Tensor:
    """A copy of `value` as it is now, with the gradient and the precision that its kind keeps."""
    if kind == "metric":
        value = value.detach()  # under a transform, `requires_grad` may be false all the same
    elif not is_grad_enabled() and value.requires_grad and not value.is_leaf:
        with torch.enable_grad():  # computed with a graph, only recorded without
            return snapshot(kind, value, copy)
    if value.dtype is float32 and value.layout is strided:
        return copy(value)
    if value.is_quantized:
        return value.dequantize()
    stacks = kind == "output" and value.is_sparse  # of the sparse layouts, only COO does
    if value.layout is not torch.strided and not (stacks or value.is_nested):
        value = value.to_dense()
    narrow = value.is_floating_point() and value.element_size() < 4  # half precision or float8
    return copy(value).float() if narrow and kind != "output" else copy(value)


def snapshot_weight(weight: Value) -> Tensor | float:
    """`weight` in a form that later changes to the original cannot reach."""
    if isinstance(weight, NUMBERS):
        return cast(float, weight)
    return snapshot("metric", as_tensor(weight))
