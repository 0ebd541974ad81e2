"""Looking a value up in a step's outputs, and then in its batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def get_data_from_batch_or_outputs(
    key: str | Iterable[str], batch: object, outputs: object = None, caller_name: str = "Callback"
) -> Any:
    """The value of `key` in `outputs`, else in `batch`. Several keys give a list.

    Args:
        key: A string, or an iterable of strings.
        batch: The step's batch. It is skipped if it is no mapping.
        outputs: What the step returned. It is skipped if it is no mapping, such as a bare loss.
        caller_name: The name that starts the `ValueError` for a key that is in neither.

    >>> batch, outputs = {"label": 1, "mask": 0}, {"logits": 0.9}
    >>> tx.get_data_from_batch_or_outputs(["logits", "label"], batch, outputs)
    [0.9, 1]
    """
    if isinstance(key, str):
        return _look_up(key, batch, outputs, caller_name)
    if not isinstance(key, Iterable):
        raise TypeError(
            f"{caller_name}: key must be a string or an iterable of strings, but got {key!r}."
        )
    return [_look_up(one, batch, outputs, caller_name) for one in key]


def _look_up(key: str, batch: object, outputs: object, caller_name: str) -> object:
    for source in (outputs, batch):
        # Membership first: indexing a defaultdict would invent the value and store it.
        if isinstance(source, Mapping) and key in source:
            return source[key]
    raise ValueError(
        f"{caller_name}: the key {key!r} is in neither the outputs nor the batch. "
        f"Output keys: {_keys(outputs)}. Batch keys: {_keys(batch)}. "
        "Ask for one of those, or add the key to the mapping that the step returns."
    )


def _keys(source: object) -> str:
    if isinstance(source, Mapping):
        return repr(list(source))
    return "[]" if source is None else f"[] (a {type(source).__name__} is no mapping)"
