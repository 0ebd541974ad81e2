"""The guards of a graph that records: none on our own code, and some that Dynamo leaves out.

Dropping ours can go once a library can declare its globals constant. The added guards can go once
Dynamo itself guards on which of its sources are the same object.
"""

from __future__ import annotations

import functools
import re
import sys
from types import FunctionType, ModuleType

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import is_from_local_source
from torch._guards import Guard, Source

from torchextractx._python.warn import is_ours

# Dynamo names the globals of the module `a.b` `G['__import_a_dot_b']`.
_OWN_GLOBAL = re.compile(r"G\['__import_(torchextractx(?:_dot_\w+)?)'\]([.\w]*)")
# The default arguments of a function that is reached from any global, as in `tx.add_loss`.
_DEFAULTS = re.compile(r"G\['(\w+)'\]([.\w]*)\.__(?:kw)?defaults__")
_NOT_IN_DICT = GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT


def drop_own_guards(graph: OutputGraph) -> None:
    """Dynamo would check each of our functions and constants before each run of the graph, which
    triples the guards of a small block. Traced code reads no global of ours that can change."""
    for guard in list(graph.guards):
        alias = getattr(guard.create_fn, "keywords", {}).get("source_b")
        ours = _is_ours(guard.name) or _is_our_default(guard.name, graph.global_scope)
        if ours or (alias is not None and _is_ours(alias.name)):
            graph.guards.inner.discard(guard)


def _is_ours(source: str) -> bool:
    """Whether a guard's `source` is a global of this package, or an attribute of one.

    The catch: Dynamo names an object by the first way on which it has met it. If our code is the
    first to use `torch.nn`, the user's later uses are guarded as `our_module.nn...` too. So a
    source that leads into a module or a class of another package does not count as ours.
    """
    match = _OWN_GLOBAL.match(source)
    holder: object = match and sys.modules.get(match[1].replace("_dot_", "."))
    if match is None or holder is None:
        return False
    for name in match[2].split(".")[1:-1]:
        holder = getattr(holder, name, None)
        if isinstance(holder, ModuleType | type):
            home = holder.__module__ if isinstance(holder, type) else holder.__name__
            if home.partition(".")[0] != "torchextractx":
                return False
    return True


def _is_our_default(source: str, scope: dict[str, object]) -> bool:
    """The guard on the function itself stays, since the user's name for it can change."""
    match = _DEFAULTS.match(source)
    if match is None:
        return False
    function = scope.get(match[1])
    for name in match[2].split(".")[1:]:
        function = getattr(function, name, None)
    return isinstance(function, FunctionType) and is_ours(function.__code__.co_filename)


def guard_not_in_dict(source: Source, name: str) -> None:
    install_guard(source.make_guard(functools.partial(_NOT_IN_DICT, attr=name)))


def guard_same(first: Source, second: Source) -> None:
    """Dynamo guards that two sources hold one object, unless only one of them is a global."""
    if is_from_local_source(first) != is_from_local_source(second):
        install_guard(first.make_guard(functools.partial(_compare, operator="is", other=second)))


def guard_distinct(first: Source | None, second: Source | None) -> None:
    """Dynamo never guards that two sources hold different objects."""
    if first is not None and second is not None:
        check = functools.partial(_compare, operator="is not", other=second)
        install_guard(first.make_guard(check))


def _compare(builder: GuardBuilder, guard: Guard, operator: str, other: Source) -> None:
    code = f"{builder.arg_ref(guard)} {operator} {builder.arg_ref(other.name)}"
    builder.add_python_lambda_leaf_guard_to_root([code], [code])
