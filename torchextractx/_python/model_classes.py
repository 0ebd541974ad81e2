"""Subclasses of ours that are made for one model class, so that they can have its signature."""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar, cast

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

T = TypeVar("T")

_by_name: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def class_of(module: nn.Module) -> type[nn.Module]:
    """Without the subclass that a parametrization adds, which holds the module and has no name
    to be pickled by."""
    return cast(Any, type_before_parametrizations(module))


def subclass_for(base: type[T], model_class: type[nn.Module]) -> type[T]:
    """A subclass of `base` with the members that `base.members_for(model_class)` returns."""
    return _subclass_for(cast(Any, base), cast(Any, model_class))


@functools.lru_cache(maxsize=256)
def _subclass_for(base: type, model_class: type[nn.Module]) -> type:
    name = f"{base.__name__}Of{model_class.__name__}"
    while name in _by_name:
        name += "_"
    members = cast(Any, base).members_for(model_class)
    made = _by_name[name] = type(name, (base,), {**members, "__module__": __name__})
    return made


def __getattr__(name: str) -> type:
    """A saved `aot_compile` function holds such a class by name, and finds it here if the model
    has been wrapped or tapped before the function is loaded."""
    if name not in _by_name:
        raise AttributeError(f"{name} has not been made yet. Build the model before loading.")
    return _by_name[name]
