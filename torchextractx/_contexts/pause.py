"""`ExtraContext.paused`.

A paused module holds another object in place of its context. So a call that is not paused pays
nothing for the feature, Dynamo's guard on the context's class tells the two states apart, and a
checkpoint restores the pause along with the context.

Threads and generators can end their pauses in any order. One that ends early hands its modules to
a later pause that also covers them.
"""

from __future__ import annotations

import threading
from typing import Any

from torch import nn

from torchextractx._modes.select import mode
from torchextractx._store.base_context import BaseContext
from torchextractx._store.binding import ATTRIBUTE
from torchextractx._store.collector import Collector
from torchextractx._terms.ignore import EVERYTHING, Patterns
from torchextractx._torch.frames import inline_methods, is_dynamo_compiling
from torchextractx._torch.modules import is_compiled_wrapper, unwrapped

_lock = threading.Lock()


@inline_methods
class Pause:
    before: list[tuple[nn.Module, BaseContext]]  # the contexts that it must put back
    ignore: Patterns  # what the context's `ignore` must be put back to

    def __init__(self, context: BaseContext, roots: list[nn.Module], view: type[Any]) -> None:
        """`view(context)` makes what a paused module holds."""
        self.context, self.roots, self.paused_view = context, roots, view

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            return self._begin()
        with _lock:
            collector = self.context._collector
            if self in collector.pauses:
                raise ValueError("This pause is already open. Call ctx.paused() for each `with`.")
            self._begin()
            collector.pauses = [*collector.pauses, self]

    def __exit__(self, *exc_info: object) -> None:
        if is_dynamo_compiling():
            return self._end(not self.roots)
        with _lock:
            pauses = self.context._collector.pauses
            later = pauses[pauses.index(self) + 1 :] if self in pauses else []
            self.context._collector.pauses = [pause for pause in pauses if pause is not self]
            for heir in later:
                theirs = set(map(id, heir.modules))
                heir.before += [pair for pair in self.before if id(pair[0]) in theirs]
                self.before = [pair for pair in self.before if id(pair[0]) not in theirs]
            whole = [heir for heir in later if not (heir.roots or self.roots)]
            if whole:
                whole[0].ignore = self.ignore
            self._end(not (self.roots or whole))

    def _begin(self) -> None:
        context, collector = self.context, self.context._collector
        for root in self.roots:
            held = getattr(unwrapped(root), ATTRIBUTE, None)
            if not isinstance(held, BaseContext):
                raise ValueError(
                    f"paused() got a {type(root).__name__} that is no part of this context's "
                    "model, or the context has not been entered."
                )
            mode().note_lookup(held, unwrapped(root))  # it may be paused already
        self.modules = [m for root in self.roots or [collector.root] for m in root.modules()]
        # A compiled wrapper passes attribute writes on to the module inside it.
        own = [(m, getattr(m, ATTRIBUTE, None)) for m in self.modules if not is_compiled_wrapper(m)]
        self.before = [(m, c) for m, c in own if isinstance(c, BaseContext) and not c._paused]
        self.ignore = context._ignore
        # If this is inside a checkpoint, its recomputation must start as things are now.
        mode().note_lookup(context, *[module for module, old in self.before if old is context])
        mode().change_collector(collector, None, _note_pause)
        view = self.paused_view(context)
        views = [(m, view if old is context else self.paused_view(old)) for m, old in self.before]
        mode().rebind(collector, views)
        if not self.roots:  # also for code that holds the context itself
            mode().change_at_once(collector, "paused()", setattr, context, "_ignore", EVERYTHING)

    def _end(self, records_again: bool) -> None:
        context, collector = self.context, self.context._collector
        mode().rebind(collector, [(module, old) for module, old in self.before if old.active])
        if records_again:
            mode().change_at_once(collector, "paused()", setattr, context, "_ignore", self.ignore)


def _note_pause(collector: Collector) -> None:
    collector.ledger.was_paused = True
