"""Who uses a tensor, read off the autograd graph, and the gradient that comes from some of them.

An *edge* is the place in the graph where all gradients for one tensor are added up. Reading the
nodes that lead there lets an observer follow a part of that sum without giving the model a view.

This file can go if the engine ever tells a hook which nodes its gradient came from.
"""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchextractx._python.grouping import grouped
from torchextractx._torch import autograd
from torchextractx._torch.version import TORCH_VERSION

NODES_ARE_NUMBERED = TORCH_VERSION >= (2, 2)

# The functions that start a pass, with the names of their roots and of the roots' gradients.
_STARTS = {
    torch.autograd.backward.__code__: ("tensors", "grad_tensors"),
    torch.autograd.grad.__code__: ("outputs", "grad_outputs"),
}

# A marker in a node's `metadata` stands for the node, whose Python object comes and goes. A hook
# that held the node would close a cycle that is never freed. An id would not do: a change in place
# frees a view's node, and another node could then get its id and pass for it.
_MARKER = "torchextractx_marker"
Edge: TypeAlias = tuple[object, int]


class Pass(NamedTuple):
    roots: list[Tensor]
    gradients: list[Tensor]


class User(NamedTuple):
    """A node that hands a gradient to an edge."""

    identity: object
    number: int  # grows as the forward runs
    changes_a_view: bool
    returns_views: bool  # a compiled graph that may have used them too


def running_passes() -> list[Pass]:
    """The calls of backward around this hook, the innermost first.

    The engine does not tell a hook its roots, so they are read off the call stack. For a device,
    the outermost call waits on another thread.
    """
    passes = _passes_under(sys._getframe())
    if not passes or isinstance(threading.current_thread(), threading._DummyThread):
        others = [top for key, top in sys._current_frames().items() if key != threading.get_ident()]
        passes += [found for top in others for found in _passes_under(top)]
    return passes


def _passes_under(top: FrameType) -> list[Pass]:
    return [
        Pass(*[bare_tensors(frame.f_locals[name]) for name in _STARTS[frame.f_code]])
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code in _STARTS
    ]


def bare_tensors(value: Any) -> list[Tensor]:
    """`value` if it is a tensor, or those that lie directly in a tuple or a list."""
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def edge_to(node: Any, index: int) -> Edge:
    return node.metadata.setdefault(_MARKER, object()), index


def user_of(node: Any) -> User:
    number = node._sequence_nr() if NODES_ARE_NUMBERED else 0
    name, marker = node.name(), node.metadata.setdefault(_MARKER, object())
    returns_views = name == autograd.COMPILED_NODE and _returns_views(node)
    return User(marker, number, name.endswith("CopySlices"), returns_views)


def next_number() -> int:
    """The `User.number` of the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


_latest: dict[int, dict[Edge, list[User]]] = {}  # by the number of its backward pass


def users_of(edge: Edge) -> list[User]:
    """In the running backward pass. The first call in a pass walks its graph. It finds none if
    the pass was started from C++."""
    if (users := _latest.get(task := autograd.graph_task_id())) is None:
        nodes = autograd.nodes_behind([root for each in running_passes() for root in each.roots])
        uses = [(node, *edge) for node in nodes for edge in node.next_functions if edge[0]]
        _latest.clear()
        users = _latest[task] = grouped((edge_to(*edge), user_of(node)) for node, *edge in uses)
    return users.get(edge, [])


def has_other_outputs(tensor: Tensor) -> bool:
    """Whether `tensor` is one of several results of a compiled graph that have a gradient. The
    graph may have computed one from another, and a hook outside would miss that use.

    AOTAutograd makes some of a graph's results again outside it, as views of the node's outputs.
    """
    if autograd.is_compiled_node(tensor.grad_fn):
        return len(_results_of(tensor.grad_fn)) > 1
    return tensor._base is not None and _returns_views(tensor._base.grad_fn)


def _returns_views(node: Any) -> bool:
    results = _results_of(node) if autograd.is_compiled_node(node) else []
    return len(results) > 1 and any(info.base_idx is not None for info in results)


def _results_of(node: Any) -> list[Any]:
    return [info for info in node._forward_cls.metadata.output_info if info.requires_grad]
