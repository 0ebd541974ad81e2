"""Which module a term belongs to, given that every module holds the same context object.

In `get_context(m).add_loss(...)` the result is used by the very next instruction and by nothing
else, so `get_context` can return a stand-in that remembers `m`. A context kept in a variable
serves the one parameter that the function ever asks a context of. Any other term has no module.
"""

from __future__ import annotations

import dis
import functools
import itertools
from types import CodeType, FrameType
from typing import Any

from torch import nn

ADD_METHODS = {"add_loss": "loss", "add_metric": "metric", "add_output": "output"}

# By id, since hashing a code object is slow. Each entry keeps its code, and so its id, alive.
_chained: dict[int, tuple[CodeType, set[int]]] = {}


def looks_up_add_method(step: Any) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in ADD_METHODS


def is_chained(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is followed at once by `.add_loss` or a sibling."""
    code = frame.f_code
    entry = _chained.get(id(code))
    if entry is None:
        if len(_chained) > 4096:
            _chained.clear()
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        pairs = [pair for pair in itertools.pairwise(steps) if looks_up_add_method(pair[1])]
        offsets = {at for call, lookup in pairs for at in range(call.offset, lookup.offset)}
        entry = _chained[id(code)] = (code, offsets)
    return frame.f_lasti in entry[1]


def calling_module(frame: FrameType) -> nn.Module | None:
    """The module for which `frame` holds a context in a variable."""
    # A subclass's method that calls `super()` stands between the two.
    while frame.f_back is not None and is_override(frame.f_code):
        frame = frame.f_back
    name = asking_parameter(frame.f_code)
    found = None if name is None else frame.f_locals.get(name)
    return found if isinstance(found, nn.Module) else None


def is_override(code: CodeType) -> bool:
    return code.co_name in ADD_METHODS and "super" in code.co_names


@functools.lru_cache(maxsize=1024)
def asking_parameter(code: CodeType) -> str | None:
    """`p`, if `code` gets contexts only as `get_context(p)` or `p.extra_context`, and never
    assigns to `p`."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
    names: set[Any] = set()
    for index, step in enumerate(steps):
        if not step.opname.startswith("LOAD_") or step.opname == "LOAD_CONST":
            continue
        if step.argval == "get_context":
            called = "CALL" in "".join(later.opname for later in steps[index + 2 : index + 3])
            names.add(_variable(steps[index + 1]) if called else None)
        elif step.argval == "extra_context":
            names.add(_variable(steps[index - 1]))
    if len(names) != 1:
        return None
    (name,) = names
    for step in steps:
        targets = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and name in targets:
            return None
    return name


def _variable(step: dis.Instruction) -> str | None:
    is_local = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return step.argval if is_local and isinstance(step.argval, str) else None
