"""The type of a model that a user hands in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from torch import nn

# `torch.compile(model)` is a module too, but type checkers are told that it is a plain callable.
Model: TypeAlias = nn.Module | Callable[..., object]


def as_module(model: Model, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs an nn.Module, not {type(model).__name__}.")
    return model
