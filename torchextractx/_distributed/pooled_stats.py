"""Statistics over all ranks, in four all-reduces. `pooling.py` says how the ranks agree on rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchextractx._distributed.pooling import agree, counts_here, device_of, group_to_pool
from torchextractx._store.stats import Stats, stats_of
from torchextractx._store.tally import Measured
from torchextractx._terms.devices import widest_float
from torchextractx._terms.moments import Moments, merged

_NEVER = 2**62


def local_stats(measured: Measured) -> Stats:
    rank = dist.get_rank() if group_to_pool(None) is not None else 0
    return stats_of(measured, {source.key: rank for source in measured})


def pooled_stats(measured: Measured, group: dist.ProcessGroup | None = None) -> Stats:
    """Each rank in `group` must call this."""
    if (group := group_to_pool(group)) is None:
        return local_stats(measured)
    ours: Measured = {}
    for source, moments in measured.items():
        counted = moments if counts_here(source.holders, group) else Moments()
        pooled_source = source._replace(holders=None)
        ours[pooled_source] = merged([ours.get(pooled_source, Moments()), counted])
    sources = agree("stats", list(ours), group)
    if not sources:
        return Stats({})
    own, world = [ours.get(source, Moments()) for source in sources], dist.get_world_size()
    real, ops = widest_float(device_of(group)), dist.ReduceOp

    def reduced(numbers: Sequence[Any], dtype: torch.dtype, op: Any) -> list[Any]:
        buffer = torch.tensor(numbers, dtype=dtype, device=device_of(group))
        dist.all_reduce(buffer, op, group)
        return buffer.tolist()

    def stamp(time: float) -> int:  # ordered by time, and then by rank
        return int(time) * world + dist.get_rank() if time < math.inf else _NEVER

    stamps = reduced([stamp(moments.fault_time) for moments in own], torch.int64, ops.MIN)
    units = reduced([moments.absmax for moments in own], real, ops.MAX)
    own = [moments.in_units_of(unit) for moments, unit in zip(own, units, strict=True)]
    sums = reduced([(m.first, m.second, m.fourth) for m in own], real, ops.SUM)
    counts = [(s in ours, m.size, m.zeros, m.nonfinite) for s, m in zip(sources, own, strict=True)]
    pooled, rank_of = {}, {}
    for index, (holders, *totals) in enumerate(reduced(counts, torch.int64, ops.SUM)):
        if holders:  # the layout also has the rows of earlier steps
            time, rank_of[sources[index].key] = divmod(stamps[index], world)
            when = math.inf if stamps[index] == _NEVER else time
            pooled[sources[index]] = Moments._make([*totals, when, units[index], *sums[index]])
    return stats_of(pooled, rank_of)


def on_any_rank(condition: bool) -> bool:
    """Each rank must call this."""
    if (group := group_to_pool(None)) is None:
        return condition
    votes = torch.tensor(int(condition), device=device_of(group))
    dist.all_reduce(votes, group=group)
    return bool(votes)
