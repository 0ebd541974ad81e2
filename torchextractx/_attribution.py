"""Which module a term belongs to, given that every module holds the same context object.

`get_context(m).add_loss(...)` belongs to `m`: the method is looked up by the very instruction
after the call. A context kept in a variable belongs to the one parameter that the function ever
asks a context of. Any other term belongs to no module.
"""

from __future__ import annotations

import dis
import functools
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from torch import nn

_PADDING = bytes([0, dis.opmap["EXTENDED_ARG"]])  # opcode 0 is an inline cache entry


class _Latest(threading.local):
    lookup: tuple[int, CodeType, int, nn.Module] | None = None


_latest = _Latest()


def note_lookup(module: nn.Module) -> None:
    """Called by `get_context`."""
    frame = sys._getframe(2)
    _latest.lookup = (id(frame), frame.f_code, frame.f_lasti, module)


def forget_lookup() -> None:
    _latest.lookup = None


def calling_module(frame: FrameType) -> nn.Module | None:
    """The module on whose behalf `frame` is looking up one of a context's methods."""
    code, lookup = frame.f_code, _latest.lookup
    if lookup is not None:
        _latest.lookup = None
        frame_id, lookup_code, offset, module = lookup
        if (
            lookup_code is code
            and frame_id == id(frame)
            and offset < frame.f_lasti
            and not code.co_code[offset + 2 : frame.f_lasti : 2].strip(_PADDING)
        ):
            return module
    name = asking_parameter(code)
    found = None if name is None else frame.f_locals.get(name)
    return found if isinstance(found, nn.Module) else None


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
