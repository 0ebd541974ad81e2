"""The tensors in what a forward returns, as the wrappers find them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchextractx._torch.trees import pytree


def _fields(leaf: object) -> dict[str, object]:
    """DDP looks into dataclasses, which pytrees take for leaves."""
    if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
        return {}
    return {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}


def tensors_with_graphs(output: object) -> list[Tensor]:
    found = []
    for leaf in pytree.tree_flatten(output)[0]:
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            found.append(leaf)
        elif fields := _fields(leaf):
            found += tensors_with_graphs(fields)
    return found


def map_leaves(function: Callable[[object], object], output: object) -> Any:
    def visit(leaf: object) -> object:
        if not (fields := _fields(leaf)):
            return function(leaf)
        twin = copy.copy(leaf)
        for name, value in map_leaves(function, fields).items():
            object.__setattr__(twin, name, value)  # it may be frozen
        return twin

    return pytree.tree_map(visit, output)
