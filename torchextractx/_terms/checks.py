"""The checks that a call passes before it becomes a term. Dynamo traces these too."""

from __future__ import annotations

from torch import Tensor

from torchextractx._terms.values import NUMBERS, is_numeric
from torchextractx._torch.frames import is_known_true


def check_labels(kind: str, name: object, op: object) -> None:
    if not isinstance(name, str):
        raise TypeError(
            f"add_{kind}() takes the name first and it must be a string, "
            f"not {type(name).__name__}. Write add_{kind}('name', value)."
        )
    if op is not None and not isinstance(op, str):
        scale = "pass weight=..." if kind == "metric" else "multiply it before the call"
        raise TypeError(
            f"add_{kind}({name!r}): op must be a string such as "
            f"{'cat' if kind == 'output' else 'mean'!r}, not {type(op).__name__}. "
            f"To weight the value, {scale}."
        )


def check_call(kind: str, name: object, value: object, op: object, weight: object) -> None:
    """Raise for a call that is wrong in itself, whatever else has been recorded."""
    check_labels(kind, name, op)
    if not is_numeric(value):
        raise TypeError(
            f"add_{kind}({name!r}): the value must be a tensor or a number, "
            f"not {type(value).__name__}. Skip the call if there is nothing to record."
        )
    if weight is None:
        return
    if not is_numeric(weight):
        raise TypeError(
            f"add_metric({name!r}): weight must be a number or a tensor, "
            f"not {type(weight).__name__}."
        )
    if op is not None and op != "mean":
        raise ValueError(
            f"add_metric({name!r}): weight makes a weighted mean and cannot go with op={op!r}. "
            "Drop one of the two."
        )
    check_sign(name, weight)
    if isinstance(weight, Tensor) and not is_known_true(weight.numel() == 1):
        shape = tuple(getattr(value, "shape", ()))
        if shapes_differ(weight.shape, shape):
            raise ValueError(
                f"add_metric({name!r}): a weight of shape {tuple(weight.shape)} does not fit a "
                f"value of shape {shape}. Give one weight, or one for each element."
            )


def shapes_differ(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    sizes = zip(first, second, strict=False)
    return len(first) != len(second) or any([is_known_true(a != b) for a, b in sizes])


def check_sign(name: object, weight: object) -> None:
    if isinstance(weight, NUMBERS) and is_known_true(weight < 0):  # type: ignore[arg-type]
        raise ValueError(f"add_metric({name!r}): weight must not be negative.")


def check_hook(name: object, hook: object) -> None:
    check_labels("hook", name, None)
    if not callable(hook):
        raise TypeError(f"add_hook({name!r}): expected a callable, not {type(hook).__name__}.")


def check_function(keyword: str, given: object, example: str) -> None:
    """For a keyword that takes a function or None."""
    if given is not None and not callable(given):
        raise TypeError(f"{keyword} must be a function {example}; got {type(given).__name__}.")


def cannot_carry(call: str, obstacle: str) -> str:
    """The message for a call whose effect could not get out of `obstacle`."""
    if obstacle in ("vmap", "a torch.func transform"):
        repair = "Transform torchextractx.with_extras(model), which returns the terms as outputs."
    elif obstacle == "register_hook":
        obstacle = "a gradient hook that is set in compiled code"
        repair = "Use torchextractx.watch or add_stats to see that gradient."
    elif any([word in obstacle for word in ("cond", "scan", "while_loop", ".map")]):
        repair = (
            "Call torchextractx.with_extras(module) in there, and return the terms that it gives."
        )
    else:
        repair = "Return the value from it and make the call outside."
    return f"{call} cannot reach its ExtraContext from inside {obstacle}. {repair}"
