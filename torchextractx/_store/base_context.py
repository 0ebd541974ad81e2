"""The state of a context, without the methods that users call.

The lower layers take a `BaseContext`, so that they need not import `ExtraContext`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchextractx._store.binding import Binding
from torchextractx._store.collector import Collector
from torchextractx._terms.ignore import Patterns


class BaseContext:
    active: bool
    logger: Callable[..., Any] | None
    _collector: Collector
    _binding: Binding
    _ignore: Patterns = ()
    _entered = False
    # Opened by this package for one forward, possibly while the user's context is open.
    _inner = False
    # What a paused module holds in place of its context.
    _paused = False

    def _require_open(self) -> None:
        if not self.active:
            raise ValueError(
                "This ExtraContext has been closed, and its records are gone. "
                "Read them inside the block, and open a new context for each step."
            )

    def _unpaused(self) -> BaseContext:
        return self

    def _sharer(self) -> BaseContext:
        """The context that the shared objects belong to. An inner one borrows them if it can."""
        outermost = self._outermost()
        return self._unpaused() if outermost is None else outermost

    def _outermost(self) -> BaseContext | None:
        """The user's own context, if one is open around this one."""
        context = self._unpaused()
        return self if context is self else context._outermost()
