"""Replacing an attribute or a hook for a while, beside other libraries that do the same."""

from __future__ import annotations

import threading
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")


def replace(holder: MutableMapping[K, Any], key: K, value: object) -> Callable[[], None]:
    """Set `holder[key]`, and return the function that undoes it.

    If someone else has replaced the entry in the meantime, their value stays: it may wrap ours,
    and putting the old one back would drop it.
    """
    existed, before = key in holder, holder.get(key)

    def undo() -> None:
        if key not in holder or holder[key] is not value:
            return
        if existed:
            holder[key] = before
        else:
            del holder[key]

    holder[key] = value
    return undo


_NOTHING = object()
_overriding = threading.Lock()
# For each place that is overridden, what each override will put back, the earliest first.
_overrides: dict[tuple[int, object], list[list[object]]] = {}


def override(holder: MutableMapping[K, Any], key: K, value: object) -> Callable[[], None]:
    """`replace`, for threads whose changes may end in any order. None of them has to wait."""
    place = id(holder), key
    with _overriding:
        ours = [holder.get(key, _NOTHING)]
        _overrides.setdefault(place, []).append(ours)
        holder[key] = value

    def undo() -> None:
        with _overriding:
            stack = _overrides[place]
            index = [other is ours for other in stack].index(True)
            del stack[index]
            if index < len(stack):  # a later one is still running, and will restore in our place
                stack[index][:] = ours
            elif holder.get(key, _NOTHING) is value and ours[0] is _NOTHING:
                del holder[key]
            elif holder.get(key, _NOTHING) is value:
                holder[key] = ours[0]
            if not stack:
                del _overrides[place]

    return undo
