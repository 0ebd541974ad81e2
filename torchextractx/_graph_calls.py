"""The functions that traced modules call. Pickled modules import them from here, by name."""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from . import _symbolic
from ._attribution import ADD_METHODS
from ._paths import join
from ._reduce import Part, reduce_all
from ._terms import Term, as_tensor, held_value, held_weight
from ._torch_internals import (
    is_dynamo_compiling,
    keep_through_dead_code_elimination,
    never_a_frame,
)
from .context import ExtraContext, get_context
from .null_context import NullContext


@keep_through_dead_code_elimination
@never_a_frame
def context_call(module: Any, path: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call `method` of `module`'s context, on behalf of what was the submodule at `path`."""
    # An fx.Interpreter runs the nodes without a module.
    context = get_context(module) if isinstance(module, nn.Module) else NullContext()
    if isinstance(context, _symbolic.SymbolicContext):  # traced again, as unpickling does
        context.path = join(context.path, path)
        return context.emit(method, *args, **kwargs)
    if method in ADD_METHODS and isinstance(context, ExtraContext):
        name, value, op = args
        return context._add(
            (module, path), ADD_METHODS[method], name, value, op, kwargs.get("weight")
        )
    return getattr(context, method)(*args, **kwargs)


def _node_for(function: Any, *args: Any) -> Any:
    """Under `symbolic_trace`, a new node that calls `function`; else None."""
    tracer = None if is_dynamo_compiling() else _symbolic.symbolic_tracer()
    return None if tracer is None else tracer.create_proxy("call_function", function, args, {})


def to_tensor(value: Any) -> Any:
    node = _node_for(to_tensor, value)
    return as_tensor(value) if node is None else node


def reduce_calls(kind: str, name: str, default_op: str, calls: Any) -> Any:
    """What a context gives for the `(value, op, weight)` calls of one name."""
    if (node := _node_for(reduce_calls, kind, name, default_op, calls)) is not None:
        return node
    terms: list[Part] = [
        Term(held_value(kind, as_tensor(value)), op if w is None else "mean", held_weight(w), None)
        for value, op, w in calls
    ]
    (result,) = reduce_all(kind, {name: terms}, default_op, lambda owner: "", False).values()
    return result


def is_context_call(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target is context_call
