"""Wrapping a method of one object for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchextractx._python.handle import Handle
from torchextractx._python.patch import replace


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> Handle:
    """Make `owner.name(...)` call `wrapper(original, ...)`, until the handle is removed."""
    original, wrappers = getattr(owner, name), [wrapper]

    def method(*args: object, **kwargs: object) -> Any:
        # If someone has wrapped this since, it outlives the handle, and then only calls through.
        return wrapper(original, *args, **kwargs) if wrappers else original(*args, **kwargs)

    undo = replace(vars(owner), name, functools.update_wrapper(method, original, updated=()))
    return Handle([undo, wrappers.clear])
