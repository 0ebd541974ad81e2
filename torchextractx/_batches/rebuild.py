"""Taking objects apart and putting copies together, without recursion or users' constructors.

Objects are read and rebuilt as the interpreter stores them: the items of the built-in container
they derive from, their `__dict__` and their slots. No class needs to cooperate.
"""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

Copies = dict[int, object]  # by the id of the original

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Read-only windows onto a mapping, and how to open the same window onto another.
_VIEWS: dict[type, Callable[..., object]] = {
    types.MappingProxyType: types.MappingProxyType,
    **{
        type(getattr(kind(), view)()): getattr(kind, view)
        for kind in (dict, OrderedDict)
        for view in ("keys", "values", "items")
    },
}
_CONTAINERS = (OrderedDict, dict, list, deque, set, frozenset, tuple)
_SCALARS = (str, bytes, int, float, complex)
# The built-in types whose whole state we can read and write.
_ALLOCATABLE = (*_CONTAINERS, defaultdict, object, types.SimpleNamespace, types.CellType)
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Node:
    """One object and what it refers to. Holding them all keeps their ids from being reused.

    Its `items` are contents, and its `attributes` are keyed by a name in `__dict__` or by a
    descriptor. An `immutable` object needs the copies of its items before it can be created.
    """

    def __init__(self, obj: object) -> None:
        cls = type(obj)
        self.obj: Any = obj
        self.is_tensor = issubclass(cls, torch.Tensor)
        self.base: Any = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
        self.immutable = self.base in (tuple, frozenset) or cls in _VIEWS
        self.items: list[object] = []
        self.attributes: dict[object, object] = {}
        # Of the built-in containers, only an `OrderedDict` can have attributes.
        if not self.is_tensor and (cls is OrderedDict or cls not in _CONTAINERS):
            self.attributes = _attributes(obj)
        self.read_items()
        self.children = [
            child for child in (*self.items, *self.attributes.values()) if type(child) not in _ATOMS
        ]

    def read_items(self) -> None:
        if type(self.obj) in _VIEWS:
            self.items = gc.get_referents(self.obj)
        elif self.base in (dict, OrderedDict):
            for key in self.base.__iter__(self.obj):
                self.items += key, dict.__getitem__(self.obj, key)
        elif self.base is not None:
            self.items = list(self.base.__iter__(self.obj))

    def new_items(self, copies: Copies) -> list[Any]:
        return [copies.get(id(item), item) for item in self.items]

    def create(self, copies: Copies) -> object:
        """The new object: with its items if it is immutable, else empty."""
        cls = type(self.obj)
        if self.is_tensor:
            return self.obj.detach()
        if cls in _VIEWS:
            return _VIEWS[cls](*self.new_items(copies))
        native: Any = _native_base(cls)
        if self.immutable:
            return native.__new__(cls, self.new_items(copies))
        if native in _SCALARS:
            return native.__new__(cls, *native.__getnewargs__(self.obj))
        if native not in _ALLOCATABLE:
            raise TypeError(
                f"detach_tensors found tensors in a {cls.__qualname__}, which it cannot copy: "
                f"{native.__qualname__} keeps state outside its attributes. Pass the tensors in "
                "a dict or a dataclass instead, and a model as its state_dict()."
            )
        return native.__new__(cls)

    def set_attributes(self, copies: Copies) -> None:
        new = copies[id(self.obj)]
        for key, value in self.attributes.items():
            value = copies.get(id(value), value)
            if isinstance(key, _DESCRIPTORS):
                key.__set__(new, value)
            else:
                object.__getattribute__(new, "__dict__")[key] = value

    def set_items(self, copies: Copies) -> None:
        new: Any = copies[id(self.obj)]
        items = self.new_items(copies)
        if self.base in (dict, OrderedDict):
            for key, value in zip(items[::2], items[1::2], strict=True):
                self.base.__setitem__(new, key, value)
        elif self.base is deque:
            deque.__init__(new, items, self.obj.maxlen)
        elif self.base in (list, set):
            self.base.__init__(new, items)


class _Method(Node):
    def read_items(self) -> None:
        self.items, self.immutable = [self.obj.__func__, self.obj.__self__], True

    def create(self, copies: Copies) -> object:
        return types.MethodType(*self.new_items(copies))


class _Partial(Node):
    def read_items(self) -> None:
        self.items = [self.obj.func, *self.obj.args, *self.obj.keywords.values()]
        self.immutable = True

    def create(self, copies: Copies) -> object:
        items, split = self.new_items(copies), 1 + len(self.obj.args)
        keywords = dict(zip(self.obj.keywords, items[split:], strict=True))
        return functools.partial.__new__(type(self.obj), *items[:split], **keywords)


class _Function(Node):
    """A function refers to its closure's cells and its defaults. Its globals are not its own."""

    _FIELDS = (
        "__defaults__",
        "__kwdefaults__",
        "__name__",
        "__qualname__",
        "__module__",
        "__doc__",
    )

    def read_items(self) -> None:
        self.items, self.immutable = list(self.obj.__closure__ or ()), True
        for name in self._FIELDS:
            self.attributes[vars(types.FunctionType)[name]] = getattr(self.obj, name)

    def create(self, copies: Copies) -> object:
        cells = tuple(self.new_items(copies))
        return types.FunctionType(self.obj.__code__, self.obj.__globals__, closure=cells)


class _Cell(Node):
    def read_items(self) -> None:
        for contents in gc.get_referents(self.obj):  # none while the variable is unassigned
            self.attributes[vars(types.CellType)["cell_contents"]] = contents


class WeakReference(Node):
    def read_items(self) -> None:
        self.items, self.immutable = [self.obj()], True

    def create(self, copies: Copies) -> object:
        return weakref.ref(*self.new_items(copies))


class _NativeCallable(Node):
    """Such as `tensor.mul`, or an `lru_cache`. What it holds can be seen, but `create` refuses."""

    def read_items(self) -> None:
        self.items = gc.get_referents(self.obj)


def node_with_code(obj: object) -> Node:
    """Like `Node(obj)`, but it also looks into whatever can be called."""
    cls = type(obj)
    if cls is types.MethodType:
        return _Method(obj)
    if cls is types.FunctionType:
        return _Function(obj)
    if cls is types.CellType:
        return _Cell(obj)
    if issubclass(cls, functools.partial):
        return _Partial(obj)
    if callable(obj) and _native_base(cls) not in _ALLOCATABLE:
        return Node(obj) if issubclass(cls, weakref.ref) else _NativeCallable(obj)
    return Node(obj)


def _native_base(cls: type) -> type:
    """The built-in type that allocates the instances of `cls`."""
    for base in cls.__mro__:
        # A few, such as built-in methods, cannot be instantiated and so have no `__new__`.
        allocates = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if allocates or isinstance(vars(base).get("__call__"), types.WrapperDescriptorType):
            return base
    return object


def _attributes(obj: object) -> dict[object, object]:
    found: dict[object, object] = {}
    cls = type(obj)
    for base in cls.__mro__:
        namespace = vars(base)
        if "__slots__" in namespace or base is defaultdict:
            # The descriptors know the mangled names, however `__slots__` was spelled.
            for slot in namespace.values():
                if isinstance(slot, types.MemberDescriptorType) and slot.__objclass__ is base:
                    try:
                        found[slot] = slot.__get__(obj)
                    except AttributeError:  # never assigned
                        continue
    if cls.__dictoffset__:
        state = object.__getattribute__(obj, "__dict__")
        if state is obj:  # the `self.__dict__ = self` idiom
            found[next(vars(c)["__dict__"] for c in cls.__mro__ if "__dict__" in vars(c))] = obj
        else:
            found.update(state)
    if issubclass(cls, torch.nn.Module):  # like any other copy, it belongs to no context
        found.pop("extra_context", None)
    return found


def copy_nodes(nodes: dict[int, Node]) -> Copies:
    """A copy of each node, in which references to any of `nodes` lead to their copies.

    A mapping that becomes a `dict` has the mapping's id as its key, and that dict as its node's
    object. So a copy is stored under both ids.
    """
    copies: Copies = {}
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
