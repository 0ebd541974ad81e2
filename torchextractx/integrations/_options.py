"""The keywords that both trainers take."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from torch import Tensor

from torchextractx._store.stats import Stats
from torchextractx._terms.checks import check_function
from torchextractx._terms.ignore import Patterns, as_patterns
from torchextractx._terms.objective import Weights, check_weights

LossWeights: TypeAlias = Weights | Callable[[int], Weights] | None
Ignore: TypeAlias = str | Iterable[str] | Callable[[int], str | Iterable[str] | None] | None
OnStep: TypeAlias = Callable[[dict[str, Tensor]], object] | None
OnStats: TypeAlias = Callable[[int, Stats], object] | None


@dataclasses.dataclass
class Options:
    loss_weights: LossWeights
    by_module: bool
    ignore: Ignore
    on_step: OnStep
    on_stats: OnStats = None  # a stored one may lack it

    def __post_init__(self) -> None:
        if isinstance(self.loss_weights, Mapping):
            check_weights(self.loss_weights)
        elif self.loss_weights is not None and not callable(self.loss_weights):
            raise TypeError(
                "loss_weights must be a mapping, or a function from the global step to one; got "
                f"{type(self.loss_weights).__name__}. Write loss_weights={{'name': 0.01}}."
            )
        check_function("on_step", self.on_step, "that takes an optimizer step's metrics")
        check_function("on_stats", self.on_stats, "that takes a step and its statistics")
        self.ignore = self.ignore if callable(self.ignore) else as_patterns(self.ignore)

    def weights_at(self, step: int) -> Weights | None:
        if self.loss_weights is None or isinstance(self.loss_weights, Mapping):
            return self.loss_weights
        scheduled = self.loss_weights(step)
        if not isinstance(scheduled, Mapping):
            raise TypeError(
                f"loss_weights({step}) returned a {type(scheduled).__name__}. "
                "Return a mapping such as {'name': 0.01} at every step."
            )
        check_weights(scheduled)
        return scheduled

    def ignore_at(self, step: int) -> Patterns:
        return as_patterns(self.ignore(step) if callable(self.ignore) else self.ignore)

    def ignore_in_evaluation(self, step: int) -> Patterns:
        return as_patterns([*self.ignore_at(step), "stats/*"])
