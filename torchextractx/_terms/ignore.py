"""The patterns of `ExtraContext(ignore=...)`."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from torchextractx._torch.frames import constant_to_dynamo

Patterns: TypeAlias = tuple[str, ...]

EVERYTHING: Patterns = ("*",)
_KINDS = ("loss/", "metric/", "output/", "gradient/", "stats/", "hook/")


def as_patterns(ignore: str | Iterable[str] | None) -> Patterns:
    """The checked patterns, sorted, so that their order makes no other compiled graph."""
    if ignore is None:
        return ()
    is_single = isinstance(ignore, str) or not isinstance(ignore, Iterable)
    patterns: list[Any] = [ignore] if is_single else [*ignore]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"ignore takes a pattern such as 'metric/*', or a list of them; "
                f"got {type(pattern).__name__}."
            )
        if not _can_match(pattern):
            raise ValueError(
                f"ignore={pattern!r} can match nothing. Patterns are compared with 'kind/name', "
                f"which starts with one of {_KINDS}. Write '*/{pattern}' for any kind."
            )
    return tuple(sorted(set(patterns)))


@constant_to_dynamo
def _can_match(pattern: str) -> bool:
    start = re.split(r"[*?\[]", pattern)[0]
    wild = start != pattern
    return any(start.startswith(kind) or (wild and kind.startswith(start)) for kind in _KINDS)


@constant_to_dynamo
def is_ignored(patterns: Patterns, kind: str, name: str) -> bool:
    return _matches(tuple(patterns), f"{kind}/{name}")


@functools.lru_cache(maxsize=4096)
def _matches(patterns: Patterns, label: str) -> bool:
    # To `fnmatch`, "[int]" is one of three letters. It is no part of the name that is read.
    label = label.replace("[int]", "")
    return any(fnmatch.fnmatchcase(label, pattern.replace("[int]", "")) for pattern in patterns)
