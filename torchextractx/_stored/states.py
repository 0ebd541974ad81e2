"""The `__setstate__` of each class whose attributes have changed since a release stored it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def restore_tree(tree: object, state: dict[str, Any]) -> None:
    if "watchers" in state:  # 0.3.0 and 0.4.0
        state["members"] = state.pop("watchers")
    vars(tree).update(state)


def restore_callback(
    callback: object, state: dict[str, Any], options: Callable[..., object]
) -> None:
    if "_loss_weights" in state:  # 0.3.0
        state["_options"] = options(state.pop("_loss_weights"), False, (), None)
    vars(callback).update(state)
