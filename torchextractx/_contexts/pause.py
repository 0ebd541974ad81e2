"""`ExtraContext.paused`.

A paused module holds another object in place of its context. So a call that is not paused pays
nothing for the feature, Dynamo's guard on the context's class tells the two states apart, and a
checkpoint restores the pause along with the context.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from torchextractx._modes.select import mode
from torchextractx._store.binding import ATTRIBUTE
from torchextractx._store.block import Block
from torchextractx._store.collector import Collector
from torchextractx._terms.ignore import EVERYTHING
from torchextractx._torch.frames import inline_only
from torchextractx._torch.modules import is_compiled_wrapper, unwrapped


class Pause:
    def __init__(
        self, context: Block, roots: list[nn.Module], paused_view: Callable[[Block], Block]
    ) -> None:
        self.context, self.roots, self.paused_view = context, roots, paused_view

    @inline_only
    def __enter__(self) -> None:
        context, collector = self.context, self.context._collector
        for root in self.roots:
            held = _context_on(unwrapped(root))
            if not isinstance(held, Block):
                raise ValueError(
                    f"paused() got a {type(root).__name__} that is no part of this context's "
                    "model, or the context has not been entered."
                )
            mode().note_lookup(held, unwrapped(root))  # it may be paused already
        modules = [m for root in self.roots or [collector.root] for m in root.modules()]
        # A compiled wrapper passes attribute writes on to the module inside it.
        found = [(m, _context_on(m)) for m in modules if not is_compiled_wrapper(m)]
        self.before = [(m, old) for m, old in found if isinstance(old, Block) and not old._paused]
        self.ignore = context._ignore
        # If this is inside a checkpoint, its recomputation must start as things are now.
        mode().note_lookup(context, *[module for module, old in self.before if old is context])
        mode().now_or_after_graph(collector, None, _note_pause)
        view = self.paused_view(context)
        views = [(m, view if old is context else self.paused_view(old)) for m, old in self.before]
        mode().rebind(collector, views)
        if not self.roots:  # also for code that holds the context itself
            mode().now_in_graph(collector, "paused()", setattr, context, "_ignore", EVERYTHING)

    @inline_only
    def __exit__(self, *exc_info: object) -> None:
        context, collector = self.context, self.context._collector
        mode().rebind(collector, [(module, old) for module, old in self.before if old.active])
        if not self.roots:
            mode().now_in_graph(collector, "paused()", setattr, context, "_ignore", self.ignore)


def _context_on(module: nn.Module) -> object:
    return getattr(module, ATTRIBUTE, None)


def _note_pause(collector: Collector) -> None:
    collector.was_paused = True
