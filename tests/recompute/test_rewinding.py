"""A recomputation is given what its first pass saw, and leaves the user's objects alone."""

import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import WIDTH, Script, batch, close, gradients

pytestmark = pytest.mark.needs_torch(2, 8)
each_kind = pytest.mark.parametrize("reentrant", [False, True])


class Box:
    pass


def check(body, reentrant, fill=lambda ctx: None, between=lambda ctx: None):
    """Two calls under checkpoints must train as they do without."""
    model, x = Script(body, mix=nn.Linear(WIDTH, WIDTH)), batch(requires_grad=True)
    twin = copy.deepcopy(model)
    for net, run in [
        (twin, twin),
        (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)),
    ]:
        with tx.ExtraContext(net) as ctx:
            fill(ctx)
            first = run(x)
            between(ctx)
            (run(first).sum() + ctx.total_loss()).backward()
    close(gradients(model), gradients(twin))


def scaled_by(read):
    return lambda self, x: (self.mix(x) * read(tx.get_context(self))).sin()


def nested(levels):
    return [1.0] if levels == 0 else {"next": [nested(levels - 1)]}


def innermost(value):
    return value if isinstance(value, list) else innermost(value["next"][0])


def holding_itself():
    value = [1.0]
    value.append(value)
    return value


# How to make an object, and how to find the sequence in it whose first item changes.
OBJECTS = {
    "deep": (lambda: nested(12), innermost),
    "long": (lambda: [[1.0] for _ in range(3000)], lambda value: value[0]),
    "holding itself": (holding_itself, lambda value: value[1][1]),
    "tensor in a list": (lambda: [torch.ones(2)], lambda value: value[0]),
    "array": (lambda: types.SimpleNamespace(a=np.ones(2)), lambda value: value.a),
}


@each_kind
@pytest.mark.parametrize(("make", "find"), OBJECTS.values(), ids=OBJECTS)
def test_a_later_change_is_rewound(make, find, reentrant):
    body = scaled_by(lambda ctx: float(find(ctx["k"])[0]))
    check(
        body, reentrant, lambda ctx: ctx.put("k", make()), lambda c: find(c["k"]).__setitem__(0, 3)
    )


@each_kind
def test_a_shared_generator_draws_the_same_again(reentrant):
    body = scaled_by(lambda ctx: ctx["python"].random() + torch.rand((), generator=ctx["torch"]))

    def fill(ctx):
        ctx["python"], ctx["torch"] = random.Random(0), torch.Generator().manual_seed(0)

    check(body, reentrant, fill)


@each_kind
def test_what_is_too_deep_is_refused_only_if_it_is_read(reentrant):
    def fill(ctx):
        ctx["deep"], ctx["k"] = nested(40), 2.0

    check(scaled_by(lambda ctx: ctx["k"]), reentrant, fill)
    with pytest.raises(RuntimeError, match=r"'deep', which cannot be kept.*their own keys"):
        check(scaled_by(lambda ctx: len(ctx["deep"])), reentrant, fill)


@each_kind
def test_two_keys_stay_one_object(reentrant):
    def fill(ctx):
        ctx["a"] = ctx["b"] = []

    check(scaled_by(lambda ctx: ctx["a"].append(0) or len(ctx["b"])), reentrant, fill)


@each_kind
def test_an_object_that_looks_the_same_keeps_its_identity_and_its_contents(reentrant):
    box = Box()
    queue = box.queue = []

    def body(self, x):
        assert tx.get_context(self)["box"] is box
        box.queue.append(0)
        box.last = 0
        return x.sin()

    with tx.ExtraContext(model := Script(body)) as ctx:
        ctx["box"] = box
        y = checkpoint(model, batch(requires_grad=True), use_reentrant=reentrant)
        del queue[0], box.last
        y.sum().backward()
    assert vars(box) == {"queue": []} and box.queue is queue


@each_kind
@pytest.mark.parametrize("kind", ["metric", "output", "loss"])
def test_a_read_gives_what_it_gave_the_first_time(kind, reentrant):
    def body(self, x):
        ctx, y = tx.get_context(self), self.mix(x)
        getattr(tx, f"add_{kind}")(self, "size", y.abs().mean())
        read = {"metric": ctx.get_metrics, "output": ctx.get_outputs, "loss": ctx.get_losses}[kind]
        return (y * read()["size"].detach().sum()).sin()

    check(body, reentrant)


def test_the_gradient_through_a_read_is_exact_or_refused():
    def body(self, x):
        tx.add_loss(self, "size", (y := self.mix(x)).abs().mean())
        return (y * tx.get_context(self).get_losses()["size"]).sin()

    check(body, reentrant=False)
    with pytest.raises(RuntimeError, match=r"Reading 'size'.*use_reentrant=False"):
        check(body, reentrant=True)


def test_a_loss_under_no_grad_is_refused_only_beside_terms_that_train():
    def body(self, x):
        with torch.no_grad():
            tx.add_loss(self, "z", x.sum())
        return self.mix(x)

    check(body, True)
    with pytest.raises(RuntimeError, match="'z' was recorded under no_grad"):
        check(body, True, between=lambda ctx: ctx.add_loss("z", batch(requires_grad=True).sum()))


@each_kind
@pytest.mark.parametrize("is_changed", [False, True])
def test_an_array_too_large_to_copy_is_checked(reentrant, is_changed):
    model = Script(lambda self, x: (x * tx.get_context(self)["table"][0][0, -1]).sin())
    table, x = np.full((2**11, 2**11), 2.0).T, batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["table"] = [table]
        y = checkpoint(model, x, use_reentrant=reentrant).sum()
    if is_changed:
        table[0, -1] = 3
        with pytest.raises(RuntimeError, match="array under the shared key 'table'"):
            y.backward()
    else:
        y.backward()
        close(x.grad, 2 * (2 * x).cos())
