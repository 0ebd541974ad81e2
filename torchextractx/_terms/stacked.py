"""Like terms that left a compiled graph as one tensor. See `_torch/stacking.py` for the reason."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchextractx._terms.term import Owner, Term


class StackedTerms(Term):
    """`value` has one row for each of `owners`."""

    def __init__(
        self, value: Tensor, op: str | None, owners: Sequence[Owner], gradients_on: bool
    ) -> None:
        super().__init__(value, op, owners[0], gradients_on)
        self.owners, self.count = owners, len(owners)

    @property
    def shape(self) -> torch.Size:
        return self.value.shape[1:]

    def rows(self) -> Tensor:
        return self.value

    def by_owner(self) -> Sequence[Term]:
        with torch.enable_grad():  # the store may keep these in place of the stack
            rows = self.value.unbind()
        terms = [Term(row, self.op, owner) for row, owner in zip(rows, self.owners, strict=True)]
        for term in terms:
            term.take_flags(self)
            term.usage = self.usage
        return terms

    def map_owners(self, function: Callable[[Owner], Owner]) -> None:
        self.owners = [function(owner) for owner in self.owners]
        self.owner = self.owners[0]
