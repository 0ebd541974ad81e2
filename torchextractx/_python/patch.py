"""Replacing an attribute or a hook for a while, beside other libraries that do the same."""

from __future__ import annotations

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
