"""The error for a framework that is not installed."""

from __future__ import annotations


def missing_extra(extra: str, needs: str) -> ImportError:
    return ImportError(
        f"torchextractx.integrations.{extra} needs {needs}. Install the {extra!r} extra: "
        f'run `pip install ".[{extra}]"` in a clone of torchextractx.'
    )
