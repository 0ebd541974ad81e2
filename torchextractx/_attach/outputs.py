"""The first tensor in what a module returns. Dynamo traces this too."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn


def _items(container: object) -> list[tuple[Any, object]]:
    if isinstance(container, (tuple, list)):
        return list(enumerate(container))
    if isinstance(container, Mapping):
        return list(container.items())
    if dataclasses.is_dataclass(container):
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


def with_tensor_replaced(output: Any, old: Tensor, new: Tensor) -> object:
    """`output` with `new` in the place of its first tensor, `old`. The original is left alone."""
    if old is new or isinstance(output, Tensor):
        return output if old is new else new
    items = _items(output)
    index = [_find_tensor(item) is not None for _, item in items].index(True)
    key, changed = items[index][0], with_tensor_replaced(items[index][1], old, new)
    if isinstance(output, (tuple, list)):
        values = [changed if position == index else item for position, item in items]
        kind: Any = type(output)
        return kind(*values) if hasattr(output, "_fields") else kind(values)
    if dataclasses.is_dataclass(output):
        return dataclasses.replace(output, **{key: changed})  # type: ignore[type-var]
    return type(output)({**output, key: changed})
