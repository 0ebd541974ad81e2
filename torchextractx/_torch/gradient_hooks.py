"""A hook on a tensor that survives a later change in place, also if the tensor is a view.

`register_hook` puts the hook on the node that made the tensor. When a view is changed in place,
autograd rebuilds its history from its base, and later uses no longer pass that node. This is
common: a `Linear` on three axes returns a view, and `ReLU(inplace=True)` changes it.

So a view's base gets a hook too, and the version counter says in backward which of the two has the
whole gradient. If the base has had other uses too, neither has.

This file can go if torch ever keeps a view's hooks when it rebuilds its history.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor, strided
from torch.fx.traceback import has_preserved_node_meta
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

from torchextractx._torch.edges import NODES_ARE_NUMBERED, Edge, edge_to, user_of, users_of
from torchextractx._torch.tracers import current_trace, dispatch_modes

# Gets a gradient, or else the reason why it cannot be seen whole.
Receive: TypeAlias = Callable[[Tensor | str], None]
# Puts a hook on a tensor. The hook calls the function with each gradient that is not None.
Register: TypeAlias = Callable[[Tensor, Receive], RemovableHandle]

_CHANGED_VIEW = "it is a view that was later changed in place, and its base has other uses"


def on_gradient(value: Tensor, receive: Receive, register: Register) -> list[RemovableHandle]:
    """Have each backward call `receive` with the gradient at `value` as it is now.

    The hooks hold no memory of `value`.
    """
    if not can_follow_base(value):
        return [register(value, receive)]
    witness, version, steps = _witness(value), value._version, _steps_to_base(value)
    cut = cutter_for(value)

    def at_view(gradient: Tensor | str) -> None:
        if witness._version == version:
            receive(gradient)

    def at_base(gradient: Any) -> None:
        if witness._version != version:
            users = [(user, own) for edge, own in steps for user in users_of(edge)]
            is_whole = all(user.changes_a_view or user.identity == own for user, own in users)
            receive(cut(gradient) if users and is_whole else _CHANGED_VIEW)

    return [register(base_of(value), at_base), register(value, at_view)]


def unless_from_graph(value: Tensor, receive: Receive, reason: str) -> Receive:
    """`receive`, which gets `reason` if `value` is a view that a compiled graph took of its input.

    Only backward can find that graph, among the users of the input. A view that was taken right
    after its base was made, as in a `Linear`, is spared the search.
    """
    node: Any = value.grad_fn
    if node is None or value._base is None or not NODES_ARE_NUMBERED:
        return receive
    number, source = node._sequence_nr(), cast(Any, value._base.grad_fn)
    if source is not None and source._sequence_nr() + 1 == number:
        return receive
    steps = _steps_to_base(value)

    def checked(gradient: Tensor | str) -> None:
        users = [user for edge, _ in steps for user in users_of(edge)]
        receive(reason if any(u.returns_views and u.number < number for u in users) else gradient)

    return checked


def _steps_to_base(view: Tensor) -> list[tuple[Edge, object]]:
    """The edges of the tensors that `view` was taken from, each with the user that took it."""
    node: Any = view.grad_fn
    steps = []
    while node is not base_of(view).grad_fn and node is not None and node.next_functions:
        parent, index = node.next_functions[0]
        steps.append((edge_to(parent, index), user_of(node).identity))
        node = parent
    return steps


def cutter_for(view: Tensor) -> Callable[[Tensor], Tensor]:
    """A function that takes from the base's gradient the part that `view` covers."""
    base, shape = base_of(view), view.shape
    if covers(view, base):
        return lambda gradient: gradient.reshape(shape)
    whole = base.size(), base.stride()
    part = view.size(), view.stride(), view.storage_offset() - base.storage_offset()
    return lambda gradient: gradient.new_empty_strided(*whole).copy_(gradient).as_strided(*part)


def can_follow_base(value: Tensor) -> bool:
    """Whether `value` is a view of an activation, whose gradient can be cut from its base's."""
    base = value._base
    if base is None or base.grad_fn is None or value.dtype != base.dtype:
        return False
    if base.layout is not strided or base.is_nested or value.is_nested:
        return False
    # A subclass, such as a DTensor, has no `as_strided`.
    return not hasattr(base, "__tensor_flatten__") or covers(value, base)


def covers(view: Tensor, base: Tensor) -> bool:
    """Whether `view` is all of `base`, in another shape."""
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
