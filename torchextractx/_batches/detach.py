"""Detaching every tensor in an object graph, without recursion and without user constructors.

Objects are read and rebuilt as the interpreter stores them: the items of the built-in container
they derive from, their `__dict__` and their slots. No class needs to cooperate.
"""

from __future__ import annotations

import enum
import functools
import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from torchextractx._torch.backward import LAZY_TENSORS

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_UNTOUCHED = (
    type,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    functools.partial,
    *LAZY_TENSORS,
)
# Read-only windows onto a mapping, and how to open the same window onto another.
_VIEWS: dict[type, Any] = {
    types.MappingProxyType: types.MappingProxyType,
    **{
        type(getattr(kind(), view)()): getattr(kind, view)
        for kind in (dict, OrderedDict)
        for view in ("keys", "values", "items")
    },
}
_CONTAINERS = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_SCALARS = (str, bytes, int, float, complex)
_ALLOCATABLE = (*_CONTAINERS, defaultdict, object, types.SimpleNamespace)


def detach_tensors(obj: Any) -> Any:
    """`obj` with every tensor in it detached, however deep it lies.

    ```python
    history.append(detach_tensors(outputs))  # keeps the values, lets go of the graph
    ```

    Types, shared references and cycles are kept. Parts that hold no tensor come back as the same
    objects, `obj` is not changed, and no `__init__` runs. As with `Tensor.detach`, the new tensors
    share memory with the old. A mapping that computes attached tensors from something other than
    its attributes cannot keep its type, and becomes a `dict`.
    """
    snapshots: dict[int, tuple[object, dict[Any, Any]]] = {}
    while True:
        nodes = _scan(obj, snapshots, skip=())
        copies = _copy(_holding_tensors(nodes))
        leaking = list(_leaking_mappings(nodes, copies))
        if not leaking:
            return copies.get(id(obj), obj)
        snapshots.update({id(mapping): (mapping, dict(mapping)) for mapping in leaking})


class _Node:
    """One object and what it refers to. Holding them all keeps their ids from being reused."""

    def __init__(self, obj: Any) -> None:
        cls = type(obj)
        self.obj = obj
        self.is_tensor = issubclass(cls, torch.Tensor)
        self.base: Any = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        self.items: list[Any] = []
        self.attributes: dict[Any, Any] = {}  # by name in `__dict__`, or by slot descriptor
        if cls in _VIEWS:
            self.items = gc.get_referents(obj)
        elif self.base in (dict, OrderedDict):
            for key in self.base.__iter__(obj):
                self.items += key, dict.__getitem__(obj, key)
        elif self.base is not None:
            self.items = list(self.base.__iter__(obj))
        if not self.is_tensor and cls not in _CONTAINERS[1:]:
            self.attributes = _attributes(obj)
        self.children = [
            child for child in (*self.items, *self.attributes.values()) if type(child) not in _ATOMS
        ]
        self.immutable = self.base in (tuple, frozenset) or cls in _VIEWS

    def create(self, copies: dict[int, Any]) -> Any:
        """The new object: with its items if it is immutable, else empty."""
        cls: Any = type(self.obj)
        if self.is_tensor:
            return self.obj.detach()
        native = next(
            base
            for base in cls.__mro__
            if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        )
        if self.immutable:
            items = [copies.get(id(item), item) for item in self.items]
            return _VIEWS[cls](*items) if cls in _VIEWS else native.__new__(cls, items)
        if native in _SCALARS:
            return native.__new__(cls, *native.__getnewargs__(self.obj))
        if native not in _ALLOCATABLE:
            raise TypeError(
                f"detach_tensors found tensors in a {cls.__qualname__}, which it cannot copy: "
                f"{native.__qualname__} keeps state outside its attributes. Pass the tensors in "
                "a dict or a dataclass instead."
            )
        return native.__new__(cls)

    def set_attributes(self, copies: dict[int, Any]) -> None:
        new = copies[id(self.obj)]
        for key, value in self.attributes.items():
            value = copies.get(id(value), value)
            if isinstance(key, (types.MemberDescriptorType, types.GetSetDescriptorType)):
                key.__set__(new, value)
            else:
                object.__getattribute__(new, "__dict__")[key] = value

    def set_items(self, copies: dict[int, Any]) -> None:
        new = copies[id(self.obj)]
        items = [copies.get(id(item), item) for item in self.items]
        if self.base in (dict, OrderedDict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                self.base.__setitem__(new, key, value)
        elif self.base is deque:
            deque.__init__(new, items, self.obj.maxlen)
        elif self.base in (list, set):
            self.base.__init__(new, items)


def _attributes(obj: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for base in type(obj).__mro__:
        namespace = vars(base)
        if "__slots__" in namespace or base is defaultdict:
            # The descriptors know the mangled names, however `__slots__` was spelled.
            for slot in namespace.values():
                if isinstance(slot, types.MemberDescriptorType) and slot.__objclass__ is base:
                    try:
                        found[slot] = slot.__get__(obj)
                    except AttributeError:  # never assigned
                        continue
    if type(obj).__dictoffset__:
        state = object.__getattribute__(obj, "__dict__")
        if state is obj:  # the `self.__dict__ = self` idiom
            found[next(vars(c)["__dict__"] for c in type(obj).__mro__ if "__dict__" in vars(c))] = (
                obj
            )
        else:
            found.update(state)
    if issubclass(type(obj), torch.nn.Module):  # like any other copy, it belongs to no context
        found.pop("extra_context", None)
    return found


def _scan(
    root: Any, snapshots: Mapping[int, tuple[object, Any]], skip: Collection[int]
) -> dict[int, _Node]:
    """All that `root` reaches, by id. Children come before their parents, cycles apart."""
    finished: dict[int, _Node] = {}
    started: set[int] = set()
    stack: list[tuple[Any, _Node | None]] = [(root, None)]
    while stack:
        obj, node = stack.pop()
        if node is not None:
            finished[id(obj)] = node
        elif not (id(obj) in started or id(obj) in skip or issubclass(type(obj), _UNTOUCHED)):
            started.add(id(obj))
            node = _Node(snapshots[id(obj)][1] if id(obj) in snapshots else obj)
            stack.append((obj, node))
            stack.extend((child, None) for child in node.children)
    return finished


def _holding_tensors(nodes: dict[int, _Node]) -> dict[int, _Node]:
    parents = defaultdict(list)
    for key, node in nodes.items():
        for child in node.children:
            parents[id(child)].append(key)
    holders = set()
    pending = [key for key, node in nodes.items() if node.is_tensor]
    while pending:
        holders.add(key := pending.pop())
        pending += parents.pop(key, ())
    return {key: node for key, node in nodes.items() if key in holders}


def _copy(nodes: dict[int, _Node]) -> dict[int, Any]:
    """A copy of each node, by the id of the original."""
    copies: dict[int, Any] = {}
    cyclic = {}
    for key, node in nodes.items():
        if all(id(child) in copies or id(child) not in nodes for child in node.children):
            copies[key] = copies[id(node.obj)] = node.create(copies)
            node.set_attributes(copies)
            node.set_items(copies)
        else:
            cyclic[key] = node

    # Every cycle passes through something mutable, which can exist before its contents do.
    # Attributes go in as early as they can, because sets and dicts hash what they are given.
    mutable = {key: node for key, node in cyclic.items() if not node.immutable}
    for key, node in mutable.items():
        copies[key] = copies[id(node.obj)] = node.create(copies)
    for node in mutable.values():
        node.set_attributes(copies)
    pending = list(reversed(cyclic))
    while pending:
        key = pending.pop()
        if key not in copies:
            missing = [id(x) for x in cyclic[key].items if id(x) in cyclic and id(x) not in copies]
            if missing:
                pending += key, *missing
            else:
                copies[key] = cyclic[key].create(copies)
    for node in cyclic.values():
        node.set_attributes(copies)
    for node in cyclic.values():
        node.set_items(copies)
    return copies


def _leaking_mappings(nodes: dict[int, _Node], copies: dict[int, Any]) -> Iterator[Any]:
    """The mappings whose own `__getitem__` still hands out attached tensors after the copy."""
    clean = {id(copies.get(key, node.obj)) for key, node in nodes.items()}
    for key, node in nodes.items():
        cls: Any = type(node.obj)
        if not issubclass(cls, Mapping):
            continue
        getter = cls.__getitem__
        if isinstance(getter, types.FunctionType) and getter.__module__ != "collections":
            mapping = copies.get(key, node.obj)
            values = _scan([mapping[name] for name in list(mapping)], {}, skip=clean).values()
            if any(value.is_tensor and value.obj.requires_grad for value in values):
                yield node.obj
