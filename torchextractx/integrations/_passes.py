"""Which forward passes count in a trainer's figures: of losses, metrics and statistics alike.

1. A pass that is known to be a reference or a rollout runs `Aside`, and counts nowhere.
2. In training, a pass with gradients off is taken for one too, wherever the batch has the same
   figure from a pass with gradients on. Otherwise a frozen part or a metric under `no_grad` would
   be lost. A loss that trains nothing never counts there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from torchextractx._contexts.inner import InnerContext
from torchextractx.integrations._wrap_method import wrap_method


class FromAPass(Protocol):
    gradients_off: bool


T = TypeVar("T", bound=FromAPass)


def in_training(kind: str, named: Mapping[Any, Sequence[T]]) -> dict[Any, Sequence[T]]:
    trained = {key: [one for one in named[key] if not one.gradients_off] for key in named}
    return {key: trained[key] or named[key] for key in named if trained[key] or kind != "loss"}


class Aside(InnerContext):
    """Hooks and shared objects work in it as usual, and what it records is dropped."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self._ignore = (*self._ignore, "stats/*")


@contextlib.contextmanager
def references_aside(root: nn.Module) -> Iterator[None]:
    """A PEFT model is the reference while its adapters are off, or TRL's "ref" is on."""
    switched = contextlib.ExitStack()

    def aside() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if torch.is_grad_enabled() else Aside(root)

    @contextlib.contextmanager
    def disable_adapter(original: Callable[[], Any], /) -> Iterator[None]:
        with original(), aside():
            yield

    def set_adapter(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        switched.close()
        if "ref" in (*args, *kwargs.values()):
            switched.enter_context(aside())
        return original(*args, **kwargs)

    with contextlib.ExitStack() as stack, switched:
        for model in [m for m in root.modules() if hasattr(type(m), "disable_adapter")]:
            stack.enter_context(wrap_method(model, "disable_adapter", disable_adapter))
            stack.enter_context(wrap_method(model, "set_adapter", set_adapter))
        yield


def run_aside(root: Any, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    with Aside(root):
        return function(*args, **kwargs)
