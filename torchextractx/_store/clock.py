"""The one order of time in which a block's values, gradients and weights came."""

from __future__ import annotations

from torch import nn
from torch.nn.parameter import is_lazy

from torchextractx._torch.autograd import version_of


class Clock:
    """It counts measurements as they arrive, so ranks that run the same code agree."""

    def __init__(self, root: nn.Module) -> None:
        self.latest = self._start = self._order = 0
        self._run: int | None = None
        # An optimizer step changes all weights that train, so one of them shows when.
        weights = (p for p in root.parameters() if p.requires_grad and not is_lazy(p))
        self._weight = next(weights, None)
        self._seen = self._changed_at = 0
        self.time_of_weights()
        self.latest = self._changed_at = 0

    def expect(self, run: int, order: int) -> None:
        """The next tick is for the gradient at this place in the order of a compiled backward."""
        if run != self._run:
            self._run, self._start = run, self.latest
        self._order = order

    def tick(self) -> int:
        self.time_of_weights()
        now = self._start + self._order if self._order else self.latest + 1
        self.latest, self._order = max(self.latest, now), 0
        return now

    def time_of_weights(self) -> int:
        """When they last changed: 0 if that was before the first measurement."""
        if self._weight is not None and (version := version_of(self._weight)) != self._seen:
            self.latest += 2  # the tick between is for the `.grad` that led to the change
            self._seen, self._changed_at = version, self.latest
        return self._changed_at
