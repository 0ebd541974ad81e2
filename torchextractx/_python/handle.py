"""What a call that changes a model returns, so that the change can be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable


class Handle:
    """Undoes a change to a model, on `remove()` or at the end of a `with` block."""

    _description = "a change to a model"

    def __init__(self, undo: Iterable[Callable[[], object]], description: str = "") -> None:
        """Each function must be safe to call again after an interrupt."""
        self._undo = list(undo)
        if description:
            self._description = description

    def remove(self) -> None:
        """Undo the change. A second call does nothing, unless the first was interrupted."""
        while self._undo:
            try:
                self._undo[-1]()
            except Exception:  # such as a warning that is an error
                self._undo.pop()
                raise
            self._undo.pop()

    def __repr__(self) -> str:
        return f"<{self._description}{'' if self._undo else ', removed'}>"

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
