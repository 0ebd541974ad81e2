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
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from torchextractx._python.warn import is_ours

ADD_METHODS = {"add_loss": "loss", "add_metric": "metric", "add_output": "output"}

# By id, since hashing a code object is slow. Each entry keeps its code, and so its id, alive.
_chained: dict[int, tuple[CodeType, set[int]]] = {}


def looks_up_add_method(step: Any) -> bool:
    """`step` is an instruction: of `dis`, of Dynamo, or a `_Step`."""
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
    name = asking_parameter(frame.f_code, frame.f_lineno)
    found = None if name is None else frame.f_locals.get(name)
    return found if isinstance(found, nn.Module) else None


def asking_parameter(code: CodeType, line: int | None) -> str | None:
    """The variable that holds the module for which a call on `line` of `code` records."""
    name, foreign_lines = _analyze(code)
    return None if line in foreign_lines else name


class _Step(NamedTuple):
    opname: str
    argval: object
    line: int
    is_jump_target: bool


def _steps(code: CodeType) -> list[_Step]:
    """The instructions of `code`, in a form that is the same on every Python.

    From 3.13 on, one instruction can do the work of two, as in `STORE_FAST_LOAD_FAST`.
    """
    steps, line, starts = [], 0, dict(dis.findlinestarts(code))
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opname in ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "COPY", "DUP_TOP"):
            continue
        words = step.opname.split("_")
        if "FAST" in words or "DEREF" in words:
            verbs = [word for word in words if word in ("LOAD", "STORE", "DELETE")]
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            for verb, name in zip(verbs, names, strict=False):
                steps.append(_Step(f"{verb}_VARIABLE", name, line, step.is_jump_target))
        else:
            steps.append(_Step(step.opname, step.argval, line, step.is_jump_target))
    return steps


@functools.lru_cache(maxsize=1024)
def _analyze(code: CodeType) -> tuple[str | None, set[int]]:
    """`p`, if `code` asks for contexts only as `get_context(p)` or `p.extra_context` and never
    assigns to `p`; and the lines that record into a context which came from somewhere else."""
    steps = _steps(code)
    asked: dict[int, str | None] = {}  # by the step that leaves the context on the stack
    for index, step in enumerate(steps):
        if not step.opname.startswith("LOAD_") or step.opname == "LOAD_CONST":
            continue
        if step.argval == "get_context":
            called = any("CALL" in later.opname for later in steps[index + 2 : index + 3])
            asked[index + 2] = _loaded(steps[index + 1]) if called else None
        elif step.argval == "extra_context":
            asked[index] = _loaded(steps[index - 1])
    stores = {i: step for i, step in enumerate(steps) if step.opname == "STORE_VARIABLE"}
    names = set(asked.values())
    if len(names) != 1 or names & {step.argval for step in stores.values()}:
        return None, set()

    def takes_context(index: int) -> bool:
        # At a jump target the value may also come from the other arm of a conditional.
        return index - 1 in asked and not steps[index].is_jump_target

    holders = {step.argval for step in stores.values()}
    holders -= {step.argval for index, step in stores.items() if not takes_context(index)}
    holders -= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    foreign_lines = set()
    for index, (before, step) in enumerate(itertools.pairwise(steps), 1):
        held = before.opname in ("LOAD_VARIABLE", "STORE_VARIABLE") and before.argval in holders
        own = takes_context(index) or (held and not step.is_jump_target)
        if looks_up_add_method(step) and not own:
            foreign_lines |= {before.line, step.line}
    return names.pop(), foreign_lines


def _loaded(step: _Step) -> str | None:
    return str(step.argval) if step.opname == "LOAD_VARIABLE" else None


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
