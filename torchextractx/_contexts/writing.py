"""How a context takes a term: by a shortcut for a tensor in plain eager code, or through its mode.

Between two of our calls the model's own work pushes our code out of the processor's caches, so each
function on the way costs about as much as copying the term. The shortcut saves most of them. It
changes no result, which `tests/contexts/test_shortcuts.py` checks.
"""

from __future__ import annotations

from torch import Tensor, float32, is_grad_enabled, strided

from torchextractx._contexts import symbolic
from torchextractx._modes.eager import name_the_module
from torchextractx._modes.intake import keep
from torchextractx._modes.select import mode
from torchextractx._store.base_context import BaseContext
from torchextractx._terms.ignore import is_ignored
from torchextractx._terms.term import Owner, Term
from torchextractx._terms.values import LazyValue, Value, snapshot
from torchextractx._torch.frames import is_dynamo_compiling
from torchextractx._torch.state import is_plain_eager
from torchextractx._torch.tracers import FX_RUNNING, FX_STATE


def add(
    context: BaseContext,
    owner: Owner,
    kind: str,
    name: str,
    value: LazyValue,
    op: str | None,
    weight: Value | None,
) -> None:
    collector = context._collector
    if (
        not is_dynamo_compiling()
        and type(value) is Tensor
        and type(name) is str
        and (op is None or type(op) is str)
        and weight is None
        and context.active
        and not (context._ignore and is_ignored(context._ignore, kind, name))
        and is_plain_eager()
        and (collector.stage_finder is None or collector.stage_finder.find() is None)
    ):
        usual = value.dtype is float32 and value.layout is strided and is_grad_enabled()
        if usual and not (kind == "metric" and value.requires_grad):
            term = Term(value.clone(), op, owner)  # all that `snapshot` would do
        else:
            term = Term(snapshot(kind, value), op, owner, is_grad_enabled())
        try:
            keep(collector, kind, name, term)
        except ValueError as error:
            name_the_module(error, collector, owner)
            raise
        return
    context._require_open()
    under_fx = not is_dynamo_compiling() and FX_STATE[FX_RUNNING]
    if under_fx and (traced := symbolic.context_for(owner)) is not None:
        traced._add(owner, kind, name, value, op, weight)
    else:
        mode().record(context, owner, kind, name, value, op, weight)
