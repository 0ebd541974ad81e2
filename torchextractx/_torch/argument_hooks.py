"""The part of an argument's gradient that flows back through one call of a module.

The module gets the argument itself. When it has returned, each node that it made from the argument
gets a hook, and their gradients are added up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchextractx._torch import autograd, edges
from torchextractx._torch.edges import Edge
from torchextractx._torch.gradient_hooks import Receive, base_of, can_follow_base, cutter_for

HANDED_ON = "the module hands this argument on, so later uses cannot be told from its own"
_SIDE_USE = "the module uses this argument for a result that it neither returns nor records"

# For each argument, the calls that have got it and have not returned, the innermost last.
open_calls: Any = WeakIdKeyDictionary()


class _Call:
    def __init__(self, argument: Tensor, receive: Receive) -> None:
        self.receive, self.first, self.last = receive, edges.next_number(), 0
        self.hooked: set[tuple[object, int]] = set()
        self.task, self.parts = -1, list[Tensor | None]()
        # A change in place to a view is a use of its base.
        self.cuts: dict[Edge, Callable[[Tensor], Tensor] | None] = {}
        self.held: list[Any] = []  # until the call ends, so that a leaf keeps its node
        for tensor in [argument, base_of(argument)] if can_follow_base(argument) else [argument]:
            node, index = torch.autograd.graph.get_gradient_edge(tensor)[:2]
            self.held.append(node)
            cut = None if tensor is argument else cutter_for(argument)
            self.cuts[edges.edge_to(node, index)] = cut

    def follow(self, results: Sequence[Tensor]) -> None:
        for node in autograd.nodes_behind(results, lambda node: node._sequence_nr() >= self.first):
            for position, (parent, index) in enumerate(node.next_functions):
                if parent is not None:
                    self._hook(node, position, edges.edge_to(parent, index))

    def _hook(self, node: Any, position: int, edge: Edge) -> None:
        user = edges.user_of(node)
        if self._counts(edge, user.changes_a_view) and (user.identity, position) not in self.hooked:
            self.hooked.add((user.identity, position))
            node.register_hook(functools.partial(self._arrive, position, self.cuts[edge]))

    def _counts(self, edge: Edge, changes_a_view: bool) -> bool:
        return edge in self.cuts and (changes_a_view or self.cuts[edge] is None)

    def _arrive(self, position: int, cut: Any, gradients: Sequence[Any], _: object) -> None:
        if self.task != autograd.graph_task_id():
            self.task, self.parts = autograd.graph_task_id(), []
        part = gradients[position]
        self.parts.append(part if part is None or cut is None else cut(part))
        users = [
            user.identity
            for edge in self.cuts
            for user in edges.users_of(edge)
            if self.first <= user.number < self.last and self._counts(edge, user.changes_a_view)
        ]
        if not users or not {identity for identity, _ in self.hooked}.issuperset(users):
            self.receive(_SIDE_USE)
        elif len(self.parts) < len(users):
            return
        elif found := [part for part in self.parts if part is not None]:
            self.receive(functools.reduce(torch.add, found))
        self.parts = []


def begin_call(argument: Tensor, receive: Receive) -> None:
    if edges.NODES_ARE_NUMBERED:
        open_calls.setdefault(argument, []).append(_Call(argument, receive))
    else:
        receive("the gradient at a module's input needs torch 2.2")


def follow_side_result(result: Tensor) -> None:
    """The running modules have made `result` besides their outputs, as a recorded loss."""
    for calls in list(open_calls.values()):
        for call in calls:
            call.follow([result])


def end_call(argument: Tensor, outputs: list[Tensor]) -> None:
    if argument not in open_calls:
        return
    call = open_calls[argument].pop()
    if not open_calls[argument]:
        del open_calls[argument]
    call.follow(outputs)
    is_unchanged = argument.grad_fn is None or edges.user_of(argument.grad_fn).number < call.first
    call.last, call.held = edges.next_number(), []
    if is_unchanged and any(output is argument for output in outputs):
        receive, call.receive = call.receive, lambda gradient: None
        receive(HANDED_ON)
