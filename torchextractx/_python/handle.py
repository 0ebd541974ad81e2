"""What a call that changes a model returns, so that the change can be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable


class Handle:
    """Undoes a change to a model, on `remove()` or at the end of a `with` block."""

    def __init__(self, undo: Iterable[Callable[[], object]]) -> None:
        self._undo = list(undo)

    def remove(self) -> None:
        """Undo the change. A second call does nothing."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
