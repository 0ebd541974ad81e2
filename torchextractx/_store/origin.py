"""What was running when a block began. Only what begins inside the block needs care."""

from __future__ import annotations

from typing import NamedTuple

from torchextractx._torch.autograd import graph_task_id
from torchextractx._torch.checkpoints import (
    FunctionCall,
    nonreentrant_checkpoints,
    recomputing,
    running_functions,
)
from torchextractx._torch.state import is_plain_eager
from torchextractx._torch.tracers import current_trace, transform_level


class Origin(NamedTuple):
    recomputation: int | None = None  # the backward pass that was recomputing
    transform_level: int = 0
    trace: object | None = None
    checkpoints: tuple[int, ...] = ()  # the ids of these, and of running `autograd.Function`s

    def is_recomputation(self) -> bool:
        """Whether the running forward repeats one that the block has seen already."""
        return recomputing() and graph_task_id() != self.recomputation

    def foreign_trace(self) -> object | None:
        """The running trace, unless the block is part of it. Its tensors must not be kept."""
        trace = current_trace()
        return None if trace is self.trace else trace

    def functions_inside(self) -> list[FunctionCall]:
        return [call for call in running_functions() if call.identity not in self.checkpoints]


PLAIN_ORIGIN = Origin()


def current_origin() -> Origin:
    if is_plain_eager():
        return PLAIN_ORIGIN
    checkpoints = [id(checkpoint.holder) for checkpoint in nonreentrant_checkpoints()]
    return Origin(
        graph_task_id() if recomputing() else None,
        transform_level(),
        current_trace(),
        (*checkpoints, *[call.identity for call in running_functions()]),
    )
