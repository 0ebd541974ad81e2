"""Finding out whether a pipeline schedule is running the current forward.

A stage leaves no mark on its module, so the only sign of it is on the call stack.

This file can go once a stage has a public way to say that it is running, and whether it is the
last.
"""

from __future__ import annotations

import sys
from typing import Literal

from torchextractx._python.warn import is_ours
from torchextractx._torch.frames import callers

_STAGE = "torch.distributed.pipelining.stage"

Stage = Literal["inferring shapes", "early", "last"]


def pipelines_imported() -> bool:
    return _STAGE in sys.modules


class StageFinder:
    """Searches the stack for the terms of one block, without doing so for every term.

    Many programs import pipelining and never use it. While the code that opened the block is
    inside one and the same call, and no stage has ever run, one search that found none is enough.
    """

    any_stage_seen = False

    def __init__(self) -> None:
        self.opener = next(f for f in callers() if not is_ours(f.f_code.co_filename))
        self.searched_at = -1

    def find(self) -> Stage | None:
        """The kind of forward that a stage is running. An early stage has no loss function."""
        if self.opener.f_lasti == self.searched_at and not StageFinder.any_stage_seen:
            return None
        for frame in callers():
            name = frame.f_code.co_name
            if frame.f_globals.get("__name__") != _STAGE:
                continue
            StageFinder.any_stage_seen = True
            if name.endswith("_inference"):  # the extra forward before a stage's first step
                return "inferring shapes"
            if name == "forward_one_chunk":
                return "last" if frame.f_locals["self"].is_last else "early"
        self.searched_at = self.opener.f_lasti
        return None
