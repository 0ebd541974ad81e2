"""Making a `forward(self, *args, **kwargs)` of ours pass for that of the user's class."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def wrapping(method: Callable[..., Any], inner: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the bound `method` whose `__wrapped__` is `inner`."""
    bound: Any = method
    copy = types.FunctionType(bound.__func__.__code__, bound.__func__.__globals__)
    vars(copy).update(vars(bound.__func__), __wrapped__=inner)
    return types.MethodType(copy, bound.__self__)


def like_forward_of(cls: type[nn.Module], template: Callable[..., object]) -> Callable[..., Any]:
    """A copy of `template` with the signature of `cls.forward`.

    FX, export and the trainers choose what to pass by that signature. The copy has its own code
    object, because Dynamo limits the recompilations of each.
    """
    copy: Any = types.FunctionType(template.__code__.replace(), template.__globals__)
    original = inspect.getattr_static(cls, "forward")
    if isinstance(original, types.FunctionType):
        signature = _signature(original)
        copy.__signature__ = signature.replace(return_annotation=inspect.Signature.empty)
    return copy


def _signature(function: Callable[..., object]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        # Annotations are evaluated only now, and may name what is imported just for type checkers.
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def name_parameters_for_fx(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX reads a root's parameters from the code of the innermost wrapped function."""
    signature = getattr(function, "__signature__", None)
    if signature is not None:
        vars(function)["__wrapped__"] = _positional_stub(signature)
    return function


def _positional_stub(signature: inspect.Signature) -> Callable[..., Any]:
    names = tuple(name for name, item in signature.parameters.items() if item.kind in _POSITIONAL)
    code = (lambda: None).__code__.replace(
        co_varnames=names, co_argcount=len(names), co_nlocals=len(names)
    )
    stub: Any = types.FunctionType(code, {})
    stub.__signature__ = signature
    return stub
