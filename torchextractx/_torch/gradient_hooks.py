"""A hook on a tensor that survives a later change in place, also if the tensor is a view.

`register_hook` puts the hook on the node that made the tensor. When a view is changed in place,
autograd rebuilds its history from its base, and later uses no longer pass that node. This is
common: a `Linear` on three axes returns a view, and `ReLU(inplace=True)` changes it.

So a view's base gets a hook too, and the version counter says in backward which of the two has the
whole gradient. The catch: after such a change, the gradient includes the base's other uses of the
same elements. This file can go if torch ever keeps a view's hooks when it rebuilds its history.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, strided
from torch.fx.traceback import has_preserved_node_meta
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from torchextractx._torch.tracers import current_trace, dispatch_modes

Receive: TypeAlias = Callable[[Tensor], None]
# Puts a hook on a tensor. The hook calls the function with each gradient that is not None.
Register: TypeAlias = Callable[[Tensor, Receive], RemovableHandle]


_UNFOLLOW = "torchextractx_unfollow"


def on_gradient(value: Tensor, receive: Receive, register: Register, is_lent: bool = False) -> None:
    """Have each backward call `receive` with the gradient at `value` as it is now.

    The hooks hold no memory of `value`. `is_lent` says that it is a view made for one module's
    forward alone. Call `end_loan` once that forward has returned.
    """
    if not can_follow_base(value):
        register(value, receive)
        return
    witnesses, version = [_witness(value)], value._version

    def has_changed() -> bool:
        return bool(witnesses) and witnesses[0]._version != version

    def unfollow() -> None:
        if not has_changed():
            witnesses.clear()

    on_base_gradient(value, receive, register, has_changed)
    register(value, lambda gradient: None if has_changed() else receive(gradient))
    if is_lent:
        vars(value)[_UNFOLLOW] = unfollow


def end_loan(view: Tensor) -> None:
    """`view` has had its last use, so a later change of its base no longer concerns its hook."""
    if _UNFOLLOW in vars(view):
        vars(view).pop(_UNFOLLOW)()


def on_base_gradient(
    view: Tensor, receive: Receive, register: Register, wanted: Callable[[], bool] = lambda: True
) -> None:
    """Have each backward call `receive` with the part of the base's gradient that `view` covers."""
    base = view._base
    assert base is not None
    shape, reshaped = view.shape, _is_reshaped(view, base)
    whole = base.size(), base.stride()
    part = view.size(), view.stride(), view.storage_offset() - base.storage_offset()

    def at_base(gradient: Tensor) -> None:
        if wanted() and reshaped:
            receive(gradient.reshape(shape))
        elif wanted():
            receive(gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part))

    register(base, at_base)


def can_follow_base(value: Tensor) -> bool:
    """Whether `value` is a view of an activation, whose gradient can be cut from its base's."""
    base = value._base
    if base is None or base.grad_fn is None or value.dtype != base.dtype:
        return False
    if base.layout is not strided or base.is_nested or value.is_nested:
        return False
    # A subclass, such as a DTensor, has no `as_strided`.
    return not hasattr(base, "__tensor_flatten__") or _is_reshaped(value, base)


def _is_reshaped(view: Tensor, base: Tensor) -> bool:
    return view.is_contiguous() and base.is_contiguous() and bool(view.numel() == base.numel())


def _witness(tensor: Tensor) -> Tensor:
    """A tensor with the version counter of `tensor`, but without its memory or its graph."""
    if current_trace() is not None:  # a traced tensor has no memory
        return tensor
    guard = torch._C._DisableTorchDispatch()  # so that a subclass gives a plain tensor
    try:
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
        return witness
    finally:
        del guard


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def unseen_by_modes() -> contextlib.AbstractContextManager[object]:
    """A block whose operations no dispatch mode sees. A selective checkpoint is such a mode, and
    would expect the same operations again when it recomputes."""
    return _disable_current_modes() if dispatch_modes() else contextlib.nullcontext()


def kept_in_backward() -> contextlib.AbstractContextManager[object]:
    """A block whose traced operations run in the compiled backward. Torch would move those that
    need no incoming gradient to the forward, such as all that follows the zeros from a `sign`."""
    if not has_preserved_node_meta():  # the backend runs the graph as it is
        return contextlib.nullcontext()
    from torch._functorch._aot_autograd import graph_capture_wrappers

    return graph_capture_wrappers.set_partitioner_tag_must_be_in_backward()


# The dispatch keys of `is_grads_batched=True` and of `torch.func.vmap`.
BATCHED_KEYS = ("Batched", "FuncTorchBatched")
_BATCHED = [torch._C._dispatch_key_parse(key) for key in BATCHED_KEYS]


def is_batched(gradient: Tensor) -> bool:
    """Whether `gradient` stands for many, as in a vectorized Jacobian, and cannot be kept."""
    keys = torch._C._dispatch_keys(gradient)
    return keys.has(_BATCHED[0]) or keys.has(_BATCHED[1])
