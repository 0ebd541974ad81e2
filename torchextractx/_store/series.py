"""The terms of one name, in a space that stays flat over a long loop."""

from __future__ import annotations

import functools
import itertools
import threading

from torch import Tensor

from torchextractx._terms.aggregate import Aggregate, condense
from torchextractx._terms.devices import Streams, stack
from torchextractx._terms.term import Entry, Term, owner_key

# A series is folded once it has about this many loose terms for each recording module.
FOLD_AT = 64
# Or fewer, if those of one module would take more than this.
FOLD_AT_BYTES = 2**18

_folding = threading.RLock()  # appending needs no lock


def patience_for(term: Term) -> int:
    """How many terms of this size a module may have before they are folded."""
    size = term.value.numel() * term.value.element_size()
    return FOLD_AT if size * FOLD_AT <= FOLD_AT_BYTES else max(1, FOLD_AT_BYTES // size)


class Series:
    """The latest terms as they came, and earlier ones folded into aggregates."""

    folded: tuple[Aggregate, ...] = ()
    folded_losses: tuple[Tensor, ...] = ()  # stacks of their values, for `ExtraContext.losses`

    def __init__(self) -> None:
        self.fold_at = FOLD_AT
        self.terms: list[Term] = []

    @functools.cached_property
    def streams(self) -> Streams:
        return Streams()

    def entries(self) -> list[Entry]:
        with _folding:
            return [*self.folded, *self.terms]

    def unstack(self) -> None:
        """Give each module's term an entry of its own."""
        with _folding:
            loose = self.terms[:]
            self.terms[: len(loose)] = [single for term in loose for single in term.by_owner()]

    def unfolded(self) -> list[Term]:
        """Each loss term, in call order."""
        with _folding:
            self.unstack()
            earlier = [value for rows in self.folded_losses for value in rows.unbind()]
            return [Term(value, None, None) for value in earlier] + self.terms

    def fold(self, kind: str) -> None:
        with _folding:
            loose = self.terms[:]
            owners = len({owner_key(term.owner) for term in loose})
            patience = min(map(patience_for, loose), default=FOLD_AT)
            has_repeats = bool(self.folded) or len(loose) > owners  # or folding saves nothing
            if not (loose and has_repeats) or 2 * len(loose) < patience * owners:
                self.fold_at = max(patience, 2) * max(owners, 1)
            elif self.streams.are_mixed or any(term.value.requires_grad for term in loose):
                # Never fold terms with gradients: their autograd graphs hold the memory, so
                # nothing would be saved.
                self.fold_at = 2 * len(loose)
            else:
                terms = [single for term in loose for single in term.by_owner()]
                self.folded = tuple(condense([*self.folded, *terms], lambda owner: owner))
                if kind == "loss":
                    values = (term.value for term in terms)
                    alike = itertools.groupby(values, lambda v: (v.shape, v.dtype, v.device))
                    self.folded_losses += tuple(stack(list(group)) for _, group in alike)
                del self.terms[: len(loose)]
                self.fold_at = patience * owners
