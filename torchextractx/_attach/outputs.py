"""The tensors in what a module returns. Dynamo traces this too."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from torchextractx._torch.frames import is_dynamo_compiling
from torchextractx._torch.version import TORCH_VERSION


def _items(container: object) -> list[tuple[Any, object]]:
    if isinstance(container, (tuple, list)):
        return list(enumerate(container))
    if isinstance(container, Mapping):
        return list(container.items())
    # Dynamo in torch 2.11 cannot ask whether None is a dataclass.
    if container is not None and dataclasses.is_dataclass(container):
        return [(f.name, getattr(container, f.name)) for f in dataclasses.fields(container)]
    return []


def _find_tensor(output: object) -> Any:
    if isinstance(output, (Tensor, fx.Proxy)):
        return output
    for _, item in _items(output):
        if (found := _find_tensor(item)) is not None:
            return found
    return None


def first_tensor(output: object, module: nn.Module, wanted_by: str) -> Tensor:
    """`output` itself, or the first tensor in a tuple, list, mapping or dataclass."""
    found = _find_tensor(output)
    if found is None:
        raise TypeError(
            f"{wanted_by} needs a tensor, and the {type(output).__name__} that the "
            f"{type(module).__name__} returned holds none. Tap it with a function instead."
        )
    return found


def floating_tensors(output: object) -> list[Tensor]:
    """Those in `output`, in order, however deep they lie."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    return [tensor for _, item in _items(output) for tensor in floating_tensors(item)]


def with_tensor_replaced(output: Any, old: Tensor, new: Tensor) -> object:
    """`output` with `new` in each place of `old`. The original is left alone."""
    if old is new or isinstance(output, Tensor):
        return new if output is old else output
    items = _items(output)
    changed = {
        key: with_tensor_replaced(item, old, new) for key, item in items if contains(item, old)
    }
    if not changed:
        return output
    if isinstance(output, (tuple, list)):
        values = [changed.get(index, item) for index, item in items]
        kind: Any = type(output)
        return kind(*values) if hasattr(output, "_fields") else kind(values)
    if not dataclasses.is_dataclass(output):
        return type(output)({**output, **changed})
    if isinstance(output, Mapping):  # as in transformers and diffusers
        return type(output)(**{**output, **changed})
    # Its constructor may compute from the fields, and must not do that twice.
    twin = object.__new__(type(output))
    for name, item in items:
        object.__setattr__(twin, name, changed.get(name, item))
    if is_dynamo_compiling() and TORCH_VERSION < (2, 13):  # it cannot list the other attributes
        return twin
    for name, item in getattr(output, "__dict__", {}).items():
        if name not in dict(items):
            object.__setattr__(twin, name, item)
    return twin


def contains(output: object, tensor: Tensor) -> bool:
    if isinstance(output, Tensor):
        return output is tensor
    return any([contains(item, tensor) for _, item in _items(output)])
