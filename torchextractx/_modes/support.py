"""Whether this torch can record inside a graph, and the fallback to graph breaks if it cannot."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from torchextractx._python.warn import warn
from torchextractx._torch import frames, version

OLDEST_COMPILED_TORCH = (2, 11)


@frames.constant_to_dynamo
def _is_supported() -> bool:
    return _check_support()


@functools.cache
def _check_support() -> bool:
    if (reason := _load_dynamo_internals()) is not None:
        _exclude_package_from_compilation()
        warn(
            f"torchextractx cannot record inside compiled graphs on torch {torch.__version__} "
            f"({reason}). Each call becomes a graph break: results are right, but slower, and "
            "fullgraph=True fails. Use a supported torch, 2.11 or later."
        )
    return reason is None


def _load_dynamo_internals() -> str | None:
    if version.TORCH_VERSION < OLDEST_COMPILED_TORCH:
        return "the release is too old"
    try:
        from torchextractx._torch import dynamo

        dynamo.check_names()
    except (ImportError, AttributeError) as error:
        return str(error)
    return None


def _exclude_package_from_compilation() -> None:
    """Older releases cannot skip a frame together with all that it calls."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torchextractx.") and module is not None:
            members = list(vars(module).values())
            for function in [found for member in members for found in frames.functions_of(member)]:
                if function.__module__ == name:
                    frames.inline_only(function, callees=False)


@frames.opaque_to_dynamo
def _break_graph() -> None:
    sys._getframe()  # for releases that ignore the decorator: none can trace this


def internals() -> Any:
    """Dynamo's internals. Without them the graph breaks, and the user's call runs eagerly."""
    if not _is_supported():
        _break_graph()
    from torchextractx._torch import dynamo

    return dynamo
