"""A tap's functions run when accelerate has put the module's weights away again.

Their place holds tensors on the meta device. Torch lets a product of those with real tensors pass,
and returns memory that nobody has written. So in such a module the functions run under a check.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchextractx._torch.trees import tensors_in

_OFFLOADED = (
    "A tap on a {} uses a weight that accelerate has offloaded, and that has no values now. Read "
    "it inside `with accelerate.utils.align_module_device(module):`, on the module that owns it."
)


class _RefuseMixing(TorchFunctionMode):
    def __init__(self, message: str) -> None:
        self.message = message

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kinds = {tensor.is_meta for tensor in tensors_in((args, kwargs))}
        if len(kinds) == 2 or (kinds == {True} and function.__name__ in ("item", "tolist")):
            raise RuntimeError(self.message)
        return function(*args, **kwargs or {})


def run_checked(function: Callable[..., Any], module: nn.Module, *args: object) -> Any:
    """`function(module, *args)`, which must not compute with an offloaded weight."""
    message = _OFFLOADED.format(type(module).__name__)
    with _RefuseMixing(message):
        result = function(module, *args)
    if isinstance(result, Tensor) and result.is_meta:
        raise RuntimeError(message)
    return result
