"""Making a `forward(self, *args, **kwargs)` of ours pass for that of the user's class."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def like_forward_of(cls: type[nn.Module], template: Any) -> Callable[..., Any]:
    """A copy of `template` with the signature of `cls.forward`.

    FX, export and the trainers choose what to pass by that signature. The copy has its own code
    object, because Dynamo limits the recompilations of each.
    """
    copy: Any = types.FunctionType(template.__code__.replace(), template.__globals__)
    original = inspect.getattr_static(cls, "forward")
    if isinstance(original, types.FunctionType):
        signature = inspect.signature(original)
        copy.__signature__ = signature.replace(return_annotation=inspect.Signature.empty)
    return copy


def name_parameters_for_fx(function: Any) -> Callable[..., Any]:
    """FX reads a root's parameters from the code of the innermost wrapped function."""
    signature = getattr(function, "__signature__", None)
    if signature is not None:
        function.__wrapped__ = _positional_stub(signature)
    return function


def _positional_stub(signature: inspect.Signature) -> Callable[..., Any]:
    names = tuple(name for name, item in signature.parameters.items() if item.kind in _POSITIONAL)
    code = (lambda: None).__code__.replace(
        co_varnames=names, co_argcount=len(names), co_nlocals=len(names)
    )
    stub: Any = types.FunctionType(code, {})
    stub.__signature__ = signature
    return stub
