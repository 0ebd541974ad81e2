"""Warnings that point at the user's line, also when a compiled graph raises them later."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Hashable
from types import FrameType
from typing import Any, TypeAlias

import torch

# A file and a line. None means the nearest caller outside torch and this package.
SourceLine: TypeAlias = tuple[str, int] | None

_PACKAGE = os.path.dirname(sys.modules["torchextractx"].__file__ or "") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_registries: dict[str, dict[Any, Any]] = {}
_settled: dict[int, set[Hashable]] = {}


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def warn(message: str, line: SourceLine = None) -> None:
    if line is not None:
        registry = _registries.setdefault(line[0], {})
        warnings.warn_explicit(message, UserWarning, *line, registry=registry)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, _TORCH)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def settled_topics(model: object) -> set[Hashable]:
    """What needs no more warnings for `model`. A context lasts one step, so it cannot know."""
    if id(model) not in _settled:
        _settled[id(model)] = set()
        weakref.finalize(model, _settled.pop, id(model), None)
    return _settled[id(model)]


def warn_once(model: object, topic: Hashable, message: str, line: SourceLine = None) -> None:
    topics = settled_topics(model)
    if topic not in topics:
        topics.add(topic)
        warn(message, line)
