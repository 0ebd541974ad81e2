"""Warnings that point at the user's line, also when a compiled graph raises them later."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType
from typing import Any, TypeAlias

import torch

Site: TypeAlias = tuple[str, int] | None

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_registries: dict[str, dict[Any, Any]] = {}


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def warn(message: str, site: Site = None) -> None:
    """Warn at `site`, a file and a line, or else at the nearest caller outside torch and us."""
    if site is not None:
        registry = _registries.setdefault(site[0], {})
        warnings.warn_explicit(message, UserWarning, *site, registry=registry)
        return
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, _TORCH)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
