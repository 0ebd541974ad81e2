"""Which module a term belongs to, given that every module holds the same context object.

In `get_context(m).add_loss(...)` the result is used by the very next instruction and by nothing
else, so `get_context` can return a recorder that remembers `m`. A context kept in a variable
serves the one parameter that the function ever asks a context of. Any other term belongs to the
innermost module that is running.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import nn

from torchextractx._python.warn import is_ours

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


def calling_module() -> nn.Module | None:
    """The module whose context the code that called into this package holds."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    name = asking_parameter(frame.f_code)
    found = None if name is None else frame.f_locals.get(name)
    return found if isinstance(found, nn.Module) else None


@functools.lru_cache(maxsize=1024)
def asking_parameter(code: CodeType) -> str | None:
    """`p`, if `code` asks for contexts only as `get_context(p)` or `p.extra_context`, and never
    assigns to `p`."""
    steps, asked = list(_steps(code)), set()
    for index, (action, name) in enumerate(steps):
        if action.startswith("LOAD_") and name == "get_context":
            is_called = any("CALL" in later for later, _ in steps[index + 2 : index + 3])
            asked.add(steps[index + 1] if is_called else ("", None))
        elif action.startswith("LOAD_") and name == "extra_context":
            asked.add(steps[index - 1])
    action, name = asked.pop() if len(asked) == 1 else ("", None)
    return name if action == "LOAD_VARIABLE" and ("STORE_VARIABLE", name) not in steps else None


def _steps(code: CodeType) -> Iterator[tuple[str, Any]]:
    """What each instruction does, and to which name, in a form that is the same on every Python.

    From 3.13 on, one instruction can do the work of two, as in `STORE_FAST_LOAD_FAST`.
    """
    for step in dis.get_instructions(code):
        words = step.opname.split("_")
        if "FAST" in words or "DEREF" in words:
            actions = [f"{word}_VARIABLE" for word in words if word in ("LOAD", "STORE", "DELETE")]
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from zip(actions, names, strict=False)
        elif step.opname not in ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "COPY", "DUP_TOP"):
            yield step.opname, None if step.opname == "LOAD_CONST" else step.argval


def running_module() -> nn.Module | None:
    """The innermost module that is running one of its methods, among those with a context."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_varnames[:1] == ("self",) and not is_ours(code.co_filename):
            found = frame.f_locals.get("self")
            if isinstance(found, nn.Module) and vars(found).get("extra_context") is not None:
                return found
        frame = frame.f_back
    return None
