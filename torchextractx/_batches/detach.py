"""Deciding which objects `detach_tensors` copies: all that lead to a tensor, and whole models."""

from __future__ import annotations

import enum
import functools
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from torchextractx._batches.rebuild import Copies, Node, WeakReference, copy_nodes, node_with_code
from torchextractx._torch.backward import LAZY_TENSORS

Nodes = dict[int, Node]  # by the id of the object

_NEVER_COPIED = (type, enum.Enum, types.ModuleType, *LAZY_TENSORS)
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


def detach_tensors(obj: object) -> Any:
    """`obj` with every tensor in it detached, however deep it lies.

    Types, shared references and cycles are kept. Parts that hold no tensor come back as the same
    objects, `obj` is not changed, and no `__init__` runs. As with `Tensor.detach`, the new tensors
    share memory with the old. A mapping that computes attached tensors from something other than
    its attributes cannot keep its type, and becomes a `dict`.

    A model comes back as a copy that runs on its own detached weights, also if it is tapped,
    hooked or compiled. What cannot be copied, such as TorchScript, is a `TypeError`.

    Args:
        obj: Anything: containers, dataclasses, modules and other objects, nested in any way.

    >>> loss = torch.ones(3, requires_grad=True).sum()
    >>> tx.detach_tensors({"loss": loss, "steps": [(1, loss)]})
    {'loss': tensor(3.), 'steps': [(1, tensor(3.))]}
    """
    # Each mapping that has to become a dict, with that dict.
    snapshots: dict[int, tuple[object, dict[object, object]]] = {}

    def read(part: object) -> Node | None:
        return _read_data(snapshots[id(part)][1] if id(part) in snapshots else part)

    while True:
        nodes = _scan([obj], read)
        copies = copy_nodes(_to_copy(nodes))
        leaking = list(_leaking_mappings(nodes, copies))
        if not leaking:
            return copies.get(id(obj), obj)
        snapshots.update({id(mapping): (mapping, dict(mapping)) for mapping in leaking})


def _read_data(obj: object) -> Node | None:
    return None if issubclass(type(obj), _CODE) else Node(obj)


def _scan(
    roots: Iterable[object], read: Callable[[object], Node | None], skip: Collection[int] = ()
) -> Nodes:
    """All that `roots` reach. Children come before their parents, cycles apart."""
    finished: Nodes = {}
    started: set[int] = set()
    stack: list[tuple[object, Node | None]] = [(root, None) for root in roots]
    while stack:
        obj, node = stack.pop()
        if node is not None:
            finished[id(obj)] = node
        elif not (id(obj) in started or id(obj) in skip or issubclass(type(obj), _NEVER_COPIED)):
            started.add(id(obj))
            if (node := read(obj)) is not None:
                stack.append((obj, node))
                stack.extend((child, None) for child in node.children)
    return finished


def _to_copy(data: Nodes) -> Nodes:
    """The nodes that must be new, so that nothing in the result leads to the tensors in `data`."""
    modules = [node.obj for node in data.values() if issubclass(type(node.obj), nn.Module)]
    for module in modules:
        _refuse_torchscript(module)
    code = _code_inside(modules, data) if modules else {}
    nodes = data | code
    parents = defaultdict(list)
    for key, node in nodes.items():
        for child in node.children:
            parents[id(child)].append(key)

    chosen = set()
    pending = [key for key, node in data.items() if node.is_tensor]
    while pending:
        key = pending.pop()
        if key not in chosen:
            chosen.add(key)
            pending += parents[key]
            if key in code or issubclass(type(nodes[key].obj), nn.Module):
                pending += (id(part) for part in _own_state(nodes[key], nodes) if id(part) in nodes)
    return {key: node for key, node in nodes.items() if key in chosen}


def _code_inside(modules: list[nn.Module], data: Nodes) -> Nodes:
    """The callables that `modules` hold, and whatever only those lead to.

    Taps, hooks, `torch.compile` and accelerate all leave a bound method, a partial or a closure
    on a module, which refers back to it. A copy that kept those would run the original.
    """

    def read(obj: object) -> Node | None:
        # A copy that only a weak reference led to would be freed at once.
        if type(obj) is weakref.ref and id(obj()) in data:
            return WeakReference(obj)
        node = node_with_code(obj)
        return data.get(id(obj), node) if type(node) is Node else node

    return {key: node for key, node in _scan(modules, read).items() if node is not data.get(key)}


def _own_state(owner: Node, nodes: Nodes) -> Iterator[object]:
    """What a copied module, or a helper of one, must not share although it holds no tensor.

    With a shared hook dictionary, a later tap on either model would land on both. With a shared
    `Dropout`, so would `.eval()`.
    """
    for name, value in owner.attributes.items():
        if isinstance(name, str) and issubclass(type(value), dict | list | set):
            yield value
            if issubclass(type(owner.obj), nn.Module) and id(value) in nodes:
                yield from (x for x in nodes[id(value)].items if issubclass(type(x), nn.Module))


def _refuse_torchscript(module: nn.Module) -> None:
    """Its weights lie in C++, where the scan does not find them."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    if scripted and any(parameter.requires_grad for parameter in module.parameters()):
        raise TypeError(
            "detach_tensors cannot cut a TorchScript module off from its weights. Pass its "
            "state_dict(), or use copy.deepcopy."
        )


def _leaking_mappings(nodes: Nodes, copies: Copies) -> Iterator[Mapping[object, object]]:
    """The mappings whose own `__getitem__` still hands out attached tensors after the copy."""
    clean = {id(copies.get(key, node.obj)) for key, node in nodes.items()}
    for key, node in nodes.items():
        cls = type(node.obj)
        if not issubclass(cls, Mapping):
            continue
        getter = cls.__getitem__
        if isinstance(getter, types.FunctionType) and getter.__module__ != "collections":
            mapping: Any = copies.get(key, node.obj)
            values = _scan([mapping[name] for name in list(mapping)], _read_data, clean).values()
            if any(value.is_tensor and value.obj.requires_grad for value in values):
                yield node.obj
