"""What a training run keeps from one batch to the next, for its log and its callbacks."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from torchextractx._contexts.extra import ExtraContext
from torchextractx._store.stats import Stats
from torchextractx.integrations._options import Options
from torchextractx.integrations._step_stats import StepStats
from torchextractx.integrations._window import Pooling, Window, collision


class Keys:
    """Who has logged under which key. A logger mixes two values that share one, whenever each is
    written."""

    def __init__(self) -> None:
        self.ours: set[str] = set()
        self.theirs: set[str] = set()

    def note_theirs(self, keys: Iterable[str]) -> None:
        self.theirs.update(keys)
        if shared := self.ours & self.theirs:
            raise collision("A recorded term", min(shared))


class TrainingLog:
    """Under `pooling`, every rank must call `entry` and `end_optimizer_step` together."""

    def __init__(self, options: Options, pooling: Pooling) -> None:
        self.on_step = options.on_step
        self.window = Window(pooling, options.by_module, training=True)
        self.optimizer_step = Window(pooling, training=True)
        self.stats = StepStats(options.on_stats, pooling.is_on)
        self.keys = Keys()
        self.stats_keys: set[str] = set()  # in the latest entry

    def clear(self) -> None:
        self.window.clear()
        self.optimizer_step.clear()
        self.stats.clear()

    def start_next_entry(self) -> None:
        self.window.clear()
        self.stats.to_log = Stats({})

    def add(self, context: ExtraContext, weight: Tensor | None = None) -> None:
        self.window.add_losses(context, weight)
        self.window.add_metrics(context)
        if self.on_step is not None:
            self.optimizer_step.add_metrics(context)

    def end_optimizer_step(self, step: int) -> None:
        self.stats.end_step(step)
        if self.on_step is not None:
            metrics = self.optimizer_step.metrics_by_module()
            self.optimizer_step.clear()
            self.on_step(metrics)

    def entry(self, beside: Iterable[str]) -> dict[str, float]:
        """The window's values. `beside` are the keys that the trainer logs itself."""
        self.keys.note_theirs(beside)
        entry = self.window.read(taken=self.keys.theirs)
        stats = self.stats.entry()
        if shared := stats.keys() & {*entry, *self.keys.theirs}:
            raise collision("A row of statistics", min(shared))
        entry, self.stats_keys = entry | stats, set(stats)
        self.keys.ours.update(entry)
        return entry
