import dataclasses
import enum
import random
import threading
import types
import weakref
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping

import pytest
import torch
from torch import nn

from torchextractx import ExtraContext, get_context
from torchextractx._batches.detach import detach_tensors


def attached(value=1.0):
    return torch.full((2,), float(value), requires_grad=True) * 1


def assert_detached(new, old):
    assert old.requires_grad and not new.requires_grad
    assert type(new) is torch.Tensor and new.data_ptr() == old.data_ptr()


Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object
    b: object = None


class Private:
    __slots__ = "__secret"

    def __init__(self, value):
        self.__secret = value

    def reveal(self):
        return self.__secret


class Inheriting(Private):
    __slots__ = ("__dict__", "__weakref__", "unset")


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Fresh(Mapping):
    def __init__(self, source):
        self.source = source

    def __getitem__(self, key):
        return [self.source(key) if callable(self.source) else self.source * key]

    def __iter__(self):
        return iter(range(20))

    def __len__(self):
        return 20


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda t: Pair(1, t), lambda o: o.b),
        (lambda t: Point(1, t), lambda o: o[1]),
        (lambda t: {t: 1}, lambda o: next(iter(o))),
        (lambda t: {Frozen((t,))}, lambda o: next(iter(o)).a[0]),
        (lambda t: ReadOnly(x=t), lambda o: o["x"]),
        (lambda t: AttrDict(x=t), lambda o: o.x if vars(o) is o else None),
        (lambda t: types.MappingProxyType({"x": t}), lambda o: o["x"]),
        (lambda t: {"x": t}.values(), lambda o: next(iter(o))),
        (lambda t: OrderedDict(x=t).items(), lambda o: dict(o)["x"]),
        (lambda t: UserDict(x=t), lambda o: o["x"]),
        (lambda t: ChainMap({}, {"x": t}), lambda o: o["x"]),
        (lambda t: UserList([t]), lambda o: o[0]),
        (lambda t: defaultdict(list, x=t), lambda o: o["x"] if o["new"] == [] else None),
        (lambda t: deque([t], maxlen=3), lambda o: o[0] if o.maxlen == 3 else None),
        (Private, Private.reveal),
        (Inheriting, lambda o: None if hasattr(o, "unset") else o.reveal()),
    ],
)
def test_containers_keep_their_type(wrap, unwrap):
    tensor = attached()
    old = wrap(tensor)
    new = detach_tensors(old)
    assert type(new) is type(old) and unwrap(old) is tensor
    assert_detached(unwrap(new), tensor)


@pytest.mark.parametrize("base", [list, dict, OrderedDict, set, frozenset, tuple, deque, str, int])
def test_subclasses_keep_instance_state(base):
    old = type("Sub", (base,), {})("7" if base in (str, int) else [(1, 2)])
    old.extra = attached()
    new = detach_tensors(old)
    assert type(new) is type(old) and new == old
    assert_detached(new.extra, old.extra)


def test_no_constructor_runs_again():
    runs = []

    @dataclasses.dataclass(slots=True)
    class Scaled:
        value: torch.Tensor
        derived: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            runs.append(1)
            self.derived = self.value * 2

    old = Scaled(attached())
    assert_detached(detach_tensors(old).derived, old.derived)
    assert runs == [1]


@pytest.mark.parametrize("slots", [False, True])
def test_attrs(slots):
    attr = pytest.importorskip("attr")
    cls = attr.make_class("C", {"_x": attr.ib(converter=lambda x: x + 1)}, slots=slots, frozen=True)
    old = cls(attached())
    assert_detached(detach_tensors(old)._x, old._x)


@pytest.mark.cpu_only("the lengths of a packed sequence")
def test_torch_structures():
    model = nn.Linear(2, 2)
    state = model.state_dict(keep_vars=True)
    packed = nn.utils.rnn.pack_sequence([attached(), attached()])
    largest = attached().max(0)
    new_model, new_state, new_packed, new_largest = detach_tensors((model, state, packed, largest))
    assert new_state._metadata is state._metadata and new_model.weight is new_state["weight"]
    assert_detached(new_state["weight"], model.weight)
    assert type(new_packed) is type(packed) and type(new_largest) is type(largest)
    assert_detached(new_packed.data, packed.data)
    assert_detached(new_largest.values, largest.values)


def test_the_copy_of_a_model_is_bound_to_no_context():
    model = nn.Linear(2, 2)
    with ExtraContext(model):
        assert not get_context(detach_tensors(model)).active


def test_a_transformers_model_output():
    generic = pytest.importorskip("transformers.modeling_outputs")
    old = generic.CausalLMOutput(logits=attached(), hidden_states=(attached(),))
    new = detach_tensors(old)
    assert type(new) is type(old) and list(new) == list(old) and new.loss is None
    assert new.logits is new["logits"] is new[0]
    assert_detached(new.hidden_states[0], old.hidden_states[0])


def test_code_passes_through():
    def function():
        pass

    holders = [function, type("C", (), {}), types.ModuleType("m"), enum.Enum("E", "A").A]
    for holder in holders:
        holder.tensor = attached()
    holders.append(nn.Linear(1, 1).forward)
    assert detach_tensors(holders) is holders


def test_a_mapping_that_builds_fresh_values():
    source = attached()
    from_state = detach_tensors(Fresh(source))
    from_closure = detach_tensors([Fresh(lambda key: source * key)])[0]
    assert (type(from_state), type(from_closure)) == (Fresh, dict)
    for new in (from_state, from_closure):
        assert [value[0][0].item() for value in new.values()] == list(range(20))
        assert not any(value[0].requires_grad for value in new.values())
    plain = Fresh(float)
    assert detach_tensors(plain) is plain
    assert_detached(detach_tensors(weakref.WeakValueDictionary(x=source))["x"], source)


def test_an_object_with_native_state_is_refused_only_if_it_holds_tensors():
    error, lock = ValueError(), threading.Lock()
    assert detach_tensors([error, lock, attached()])[:2] == [error, lock]
    error.tensor = attached()
    with pytest.raises(TypeError, match="tensors in a ValueError"):
        detach_tensors(error)


@pytest.mark.parametrize("kind", [list, tuple, UserList])
def test_ten_thousand_levels_each_shared_twice(kind):
    old = tensor = attached()
    for _ in range(10_000):
        old = kind([old, old])
    new = detach_tensors(old)
    for _ in range(10_000):
        assert new[0] is new[1]
        new = new[0]
    assert_detached(new, tensor)


@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_cycle_through_a_set_that_hashes_by_value(kind):
    class Keyed:
        def __hash__(self):
            return hash(self.key)

    old = Keyed()
    old.key = ("name", attached())
    old.peers = kind([old])
    new = detach_tensors(old)
    assert new in new.peers and not new.key[1].requires_grad


def children(obj):
    if isinstance(obj, Mapping):
        return list(obj.values())
    if isinstance(obj, list | tuple | deque):
        return list(obj)
    if isinstance(obj, Private):
        return [obj.reveal()]
    return list(vars(obj).values()) if isinstance(obj, Frozen | types.SimpleNamespace) else []


def reachable(root):
    found, pending = {}, [root]
    while pending:
        obj = pending.pop()
        if id(obj) not in found:
            found[id(obj)] = obj
            pending += children(obj)
    return list(found.values())


def random_structure(rng):
    builders = [
        lambda a, b: [a, b],
        lambda a, b: (a, b),
        lambda a, b: {"a": a, "b": b},
        lambda a, b: OrderedDict(b=b, a=a),
        lambda a, b: deque([a, b]),
        lambda a, b: types.MappingProxyType({"a": a}),
        lambda a, b: types.SimpleNamespace(a=a, b=b),
        lambda a, b: Inheriting(a),
        Pair,
        Frozen,
    ]
    pool = [attached(), nn.Parameter(torch.ones(1)), 1, "text", None, [], {}]
    for _ in range(rng.randrange(1, 30)):
        pool.append(rng.choice(builders)(rng.choice(pool), rng.choice(pool[-4:])))
    for obj in rng.choices(pool, k=rng.randrange(8)):  # these close the cycles
        if isinstance(obj, list | deque):
            obj.append(rng.choice(pool))
        elif isinstance(obj, dict):
            obj["back"] = rng.choice(pool)
        elif isinstance(obj, Frozen | types.SimpleNamespace):
            vars(obj)["back"] = rng.choice(pool)
    return pool[-1]


def test_random_structures_map_one_to_one():
    for seed in range(300):
        root = random_structure(random.Random(seed))
        before = [(obj, list(map(id, children(obj)))) for obj in reachable(root)]
        images, pending = {}, [(root, detach_tensors(root))]
        while pending:
            old, new = pending.pop()
            if id(old) in images:
                assert images[id(old)] is new, seed
                continue
            images[id(old)] = new
            assert (new is not old) == any(map(torch.is_tensor, reachable(old))), seed
            if torch.is_tensor(old):
                assert_detached(new, old)
            else:
                assert type(new) is type(old), seed
                pending += zip(children(old), children(new), strict=True)
        assert len(set(map(id, images.values()))) == len(images), seed
        assert all(list(map(id, children(obj))) == ids for obj, ids in before), seed
