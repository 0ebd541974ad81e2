"""The keywords that both trainers take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from torch import Tensor

from torchextractx._store.stats import Stats
from torchextractx._terms.ignore import Patterns, as_patterns
from torchextractx._terms.objective import Weights, check_weights

LossWeights: TypeAlias = Weights | Callable[[int], Weights] | None
Ignore: TypeAlias = str | Iterable[str] | Callable[[int], str | Iterable[str] | None] | None
OnStep: TypeAlias = Callable[[dict[str, Tensor]], object] | None
OnStats: TypeAlias = Callable[[int, Stats], object] | None


class Options:
    on_stats: OnStats = None  # a stored one may lack it

    def __init__(
        self,
        loss_weights: LossWeights,
        by_module: bool,
        ignore: Ignore,
        on_step: OnStep,
        on_stats: OnStats = None,
    ) -> None:
        if loss_weights is None or isinstance(loss_weights, Mapping):
            check_weights(loss_weights)
        elif not callable(loss_weights):
            raise TypeError(
                "loss_weights must be a mapping, or a function from the global step to one; got "
                f"{type(loss_weights).__name__}. Write loss_weights={{'name': 0.01}}."
            )
        if on_step is not None and not callable(on_step):
            raise TypeError(
                "on_step must be a function that takes an optimizer step's metrics; "
                f"got {type(on_step).__name__}."
            )
        if on_stats is not None and not callable(on_stats):
            raise TypeError(
                "on_stats must be a function that takes a step and its statistics; "
                f"got {type(on_stats).__name__}."
            )
        self.loss_weights, self.by_module = loss_weights, by_module
        self.on_step, self.on_stats = on_step, on_stats
        self.ignore = ignore if callable(ignore) else as_patterns(ignore)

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
        return as_patterns(self.ignore(step)) if callable(self.ignore) else self.ignore

    def ignore_in_evaluation(self, step: int) -> Patterns:
        return as_patterns([*self.ignore_at(step), "stats/*"])
