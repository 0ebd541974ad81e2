"""How many of an evaluation batch's rows count.

If the ranks do not divide a data set, its first samples come again to fill their last batches. A
term is already reduced over its batch, so those rows are cut off before the step. What the step
then gathers or returns is filled up again, since the trainer expects like sizes on all ranks.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchextractx._distributed.pooling import device_of
from torchextractx._torch.trees import map_tensors, tensors_in


def _lengths(batch: object) -> list[int]:
    return [len(tensor) for tensor in tensors_in(batch) if tensor.dim()]


class Rows(NamedTuple):
    given: int
    new: int  # the first of them, which are no repeats
    filled_anywhere: bool = False  # on any rank

    @classmethod
    def of(cls, batch: object) -> Rows:
        """For a dataloader that does not tell its sizes."""
        sizes = _lengths(batch)
        rows = sizes[0] if sizes else len(batch) if isinstance(batch, list) else 1
        return cls(rows, rows)

    def can_cut(self, batch: object) -> bool:
        """A tensor may hold several parts of `given` rows, as DPO's chosen and rejected do."""
        sizes = _lengths(batch)
        return bool(sizes) and all(size % self.given == 0 for size in sizes)

    def cut(self, batch: Any) -> Any:
        if not (0 < self.new < self.given and self.can_cut(batch)):
            return batch
        return self._cut(batch)

    def _cut(self, item: Any) -> Any:
        if isinstance(item, Tensor) and item.dim():
            return item.unflatten(0, (-1, self.given))[:, : self.new].flatten(0, 1)
        if isinstance(item, MutableMapping):
            twin = copy.copy(item)
            twin.update({key: self._cut(value) for key, value in item.items()})
            return twin
        if type(item) not in (list, tuple):
            return item if isinstance(item, Mapping) else map_tensors(self._cut, item)
        is_by_row = len(item) == self.given and not tensors_in(item)  # such as texts
        return item[: self.new] if is_by_row else type(item)(map(self._cut, item))

    def require_cut(self, batch: object, has_records: bool) -> None:
        if has_records and 0 < self.new < self.given and not self.can_cut(batch):
            raise ValueError(
                "The last evaluation batch is filled up with repeated samples, which would count "
                "twice, and its tensors have no row for each sample that could be cut off. Use a "
                "data set whose size the ranks' batches divide, or drop the last batch."
            )

    def refilled(self, output: Any) -> Any:
        """The trainer drops the added rows once it has gathered them."""
        if not 0 < self.new < self.given:
            return output
        index = torch.arange(self.given) % self.new
        return map_tensors(lambda x: x[index] if x.shape[:1] == (self.new,) else x, output)


def gather_alike(gather: Callable[..., object], /, data: Any, *args: Any, **kwargs: Any) -> object:
    """`gather`, after each rank has repeated its rows up to the longest's number."""

    def filled(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        most = torch.tensor(len(tensor), device=device_of(dist.group.WORLD))  # type: ignore[arg-type]
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return tensor[torch.arange(int(most)) % len(tensor)] if 0 < len(tensor) < most else tensor

    return gather(map_tensors(filled, data), *args, **kwargs)
