"""Replacing an attribute or a hook for a while, beside other libraries that do the same."""

import collections
import threading
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

_NOTHING = object()
_lock = threading.RLock()
# For each place, what each of its open changes will put back, the earliest first.
_open: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def replace(holder: MutableMapping[Any, Any], key: object, value: object) -> Callable[[], None]:
    """Set `holder[key]`, and return the function that undoes it. That is safe to call again.

    Changes to one place may end in any order, as those of threads do. If someone else has replaced
    the entry in the meantime, their value stays: it may wrap ours, and putting the old one back
    would drop it.
    """
    with _lock:
        changes = _open.setdefault((id(holder), key), collections.OrderedDict())
        changes[ours := object()] = holder.get(key, _NOTHING)
        holder[key] = value

    def undo() -> None:
        with _lock:
            if ours not in changes:
                return
            later = list(changes)[list(changes).index(ours) + 1 :]
            # If a later change is still open, it would put our value back when it ends. Give it
            # the value from before ours instead.
            place, name = (changes, later[0]) if later else (holder, key)
            if place.get(name, _NOTHING) is value:
                if later or changes[ours] is not _NOTHING:
                    place[name] = changes[ours]
                else:
                    del place[name]
            del changes[ours]

    return undo
