"""Replacing a method of one object for a while."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchextractx._python.handle import Handle


def stand_in(owner: object, name: str, wrapper: Callable[..., Any]) -> Handle:
    """Make `owner.name(...)` call `wrapper(original, ...)`, until the handle is removed."""
    attributes, original = vars(owner), getattr(owner, name)
    was_own, removed = name in attributes, False

    def method(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if removed else wrapper(original, *args, **kwargs)

    def remove() -> None:
        nonlocal removed
        removed = True
        if attributes.get(name) is not method:
            return  # something that has wrapped it since stays, and calls through
        if was_own:
            attributes[name] = original
        else:
            del attributes[name]

    attributes[name] = functools.update_wrapper(method, original, updated=())
    return Handle([remove])
