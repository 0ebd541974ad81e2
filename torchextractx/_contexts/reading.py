"""How a context reduces its terms: by a shortcut for plain sums and means, or through its mode.

`writing.py` says why a shortcut pays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchextractx._modes.select import mode
from torchextractx._recompute.lookups import as_first_read
from torchextractx._store.base_context import BaseContext
from torchextractx._store.collector import Collector
from torchextractx._store.paths import WHOLE_MODEL, Scope
from torchextractx._terms.reduce import NamedEntries, reduce_with_sources
from torchextractx._terms.term import Term
from torchextractx._torch.frames import is_dynamo_compiling
from torchextractx._torch.state import is_plain_eager


class Reduced(NamedTuple):
    covered: NamedEntries
    values: dict[str, Any]
    sources: NamedEntries  # the entries that count in each value


def reduced(
    context: BaseContext, kind: str, op: str, by_module: bool = False, within: Scope | None = None
) -> Reduced:
    """`op` is for terms without one. `within` takes only that scope's unpopped losses."""
    whole_model = not by_module and (within is None or within is WHOLE_MODEL)
    is_plain = not is_dynamo_compiling() and is_plain_eager()
    if is_plain and whole_model and kind != "output" and context.active:
        found = _reduced_plainly(context._collector, kind, op)
        if found is not None:
            return found
    context._require_open()
    named = mode().named_entries(context, kind, by_module, within)
    path_of = mode().paths(context._collector).first_of
    results, sources = reduce_with_sources(kind, named, op, path_of, by_module)
    if not (is_plain or is_dynamo_compiling()):
        results = as_first_read(context, results)
        sources = {key: sources.get(key, []) for key in results}
    return Reduced(named, results, sources)


def _reduced_plainly(collector: Collector, kind: str, default_op: str) -> Reduced | None:
    """None unless the terms of each name are alike, and only need to be summed or averaged."""
    if collector.unsettled or collector.ledger.pops:
        return None
    results, named = {}, {}
    for name, series in list(collector.series[kind].items()):
        terms = series.terms[:]  # before looking at `folded`, which another thread may fill
        if series.folded or not terms or "[int]" in name:
            return None
        first, values = terms[0], []
        for term in terms:
            alike = term.op == first.op and term.gradients_off == first.gradients_off
            if not alike or term.weight is not None or type(term) is not type(first):
                return None
            values.append(term.value)
        try:
            if type(first) is Term:
                rows = torch.stack(values)
            else:  # a graph has stacked them already
                rows = values[0] if len(values) == 1 else torch.cat(values)
        except (RuntimeError, TypeError):  # shapes or devices differ, or one has no float64
            return None
        op = default_op if first.op is None else first.op
        # On a device that may lack float64, the general path can return float32 for these terms.
        is_wide = rows.dtype is torch.float64 and not rows.is_cpu
        if op not in ("sum", "mean") or is_wide or not rows.is_floating_point():
            return None
        reduce = rows.sum if op == "sum" else rows.mean
        # Without an axis, backward has less to do.
        results[name], named[name] = reduce() if rows.dim() == 1 else reduce(0), terms
    return Reduced(named, results, named)
