"""Noticing an `extensions` block that computed nothing.

A backward pass that reaches an extended model reports its own problems. One that reaches none
runs no hook of ours, so only the block around it can tell the user.
"""

from __future__ import annotations

from typing import NoReturn

from torchextractx._torch.backward import count_backward_passes
from torchextractx._torch.frames import inline_methods


@inline_methods
class Progress:
    """How far the backward passes inside one `extensions` block have come."""

    def __init__(self) -> None:
        self.reached_module = False
        self.reached_parameter = False
        self.excused = False  # the user has been told, or an inner block took over
        self._open = True
        self._passes_before = count_backward_passes()

    def close(self, needs_module: bool, needs_parameter: bool) -> None:
        """Raise if backward ran but gave the active extensions nothing to work on.

        A block without any backward is fine: it may wrap a step that is evaluating.
        """
        self._open = False
        served = self.reached_parameter or (self.reached_module and not needs_parameter)
        if served or self.excused or not (needs_module or needs_parameter):
            return
        before, now = self._passes_before, count_backward_passes()
        if before is None or now is None or now == before + 1:  # counting is itself one pass
            return
        if self.reached_module:
            self._refuse(
                "no backward pass in it reached a trainable parameter of an extended model. "
                "Unfreeze the parameters, or list them among the inputs of autograd.grad."
            )
        self._refuse(
            "no backward pass in it trained an extended model. Call extend(model) before the "
            "forward pass, and again after CTX.remove_hooks(), and run the model uncompiled."
        )

    def backward_ran_outside(self) -> None:
        """A forward that ran inside this block is being differentiated with no extension on."""
        if not (self._open or self.excused or self.reached_module or self.reached_parameter):
            self._refuse("backward ran after the block had ended. Move backward() into it.")

    def _refuse(self, reason: str) -> NoReturn:
        self.excused = True
        raise RuntimeError(f"This `extensions` block computed nothing: {reason}")
