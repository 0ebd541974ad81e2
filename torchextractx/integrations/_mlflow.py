"""MLflow's file store keeps each key as a file, so no key can also be the folder of another."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import TypeVar

T = TypeVar("T")


def is_mlflow(receiver: object) -> bool:
    """Whether this is Lightning's logger or transformers' callback for it."""
    return any(cls.__name__ in ("MLFlowLogger", "MLflowCallback") for cls in type(receiver).__mro__)


def for_mlflow(entry: Mapping[str, T], ours: Container[str]) -> dict[str, T]:
    """`loss/l1` becomes `losses/l1`, beside the trainer's own `loss`. A term that has the name of a
    module, whose own values lie below it, gets `/all` at its end."""
    folders = {key[: slash.start()] for key in entry for slash in re.finditer("/", key)}

    def renamed(key: str) -> str:
        return re.sub("(^|_)loss/", r"\1losses/", key, count=1) + "/all" * (key in folders)

    return {renamed(key) if key in ours else key: value for key, value in entry.items()}
