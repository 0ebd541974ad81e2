"""Warnings that point at the user's line, also when a compiled graph raises them later."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any, TypeAlias

import torch

# A file and a line. None means the nearest caller outside torch and this package.
SourceLine: TypeAlias = tuple[str, int] | None

_PACKAGE = os.path.dirname(sys.modules["torchextractx"].__file__ or "") + os.sep
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_registries: dict[str, dict[Any, Any]] = {}
_settled: dict[int, set[Hashable]] = {}


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def warn(message: str, line: SourceLine = None) -> None:
    frame, level = _users_frame(sys._getframe())
    if line is None and frame is None:
        line = _line_that_waits_for_backward()
    if line is None:
        warnings.warn(message, UserWarning, stacklevel=level)
    else:
        registry = _registries.setdefault(line[0], {})
        warnings.warn_explicit(message, UserWarning, *line, registry=registry)


def _users_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """The nearest frame outside torch and this package, and its stack level."""
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, TORCH_FOLDER)):
        frame, level = frame.f_back, level + 1
    return frame, level


def _line_that_waits_for_backward() -> SourceLine:
    """A device's autograd thread has no frame of the user's. The one that called backward has."""
    for top in sys._current_frames().values():
        if top.f_code.co_filename.startswith(TORCH_FOLDER + "autograd"):
            frame, _ = _users_frame(top)
            if frame is not None:
                return frame.f_code.co_filename, frame.f_lineno
    return None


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


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first few of `names`, quoted, for a message."""
    return ", ".join(map(repr, names[:most])) + " and more" * (len(names) > most)
