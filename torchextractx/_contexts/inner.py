"""The context that this package opens itself, around one forward."""

from __future__ import annotations

from torch import nn

from torchextractx._contexts.extra import ExtraContext
from torchextractx._contexts.lookup import find_context
from torchextractx._modes.select import mode
from torchextractx._store.base_context import BaseContext
from torchextractx._torch.frames import inline_only
from torchextractx._torch.modules import unwrapped


class InnerContext(ExtraContext):
    """Collects for one forward, also while another context is open on the model.

    Shared objects, watched gradients and the logger stay those of the outer context.
    """

    _inner = True

    @inline_only
    def __init__(self, root: nn.Module) -> None:
        module = unwrapped(root)
        found = find_context(module)
        self.outer = found if isinstance(found, ExtraContext) else None
        super().__init__(root, None if self.outer is None else self.outer.logger)
        if self.outer is None:
            mode().note_lookup(None, module)
        else:
            self._collector.shared = mode().shared_state(self.outer, module)

    def _outermost(self) -> BaseContext | None:
        return None if self.outer is None else self.outer._outermost()
