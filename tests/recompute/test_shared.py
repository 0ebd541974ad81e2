"""Shared objects of any shape, under torch's checkpoints."""

import collections
import dataclasses
import gc
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.reruns import TORCH, non_reentrant, plain, reentrant
from tests.models import Script, batch, calls_made, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 8)
each_kind = pytest.mark.parametrize("wrap", TORCH.values(), ids=TORCH)

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(slots=True)
class Slotted:
    items: list


# Each is how to make the object, and how to find the list or the like in it.
HOLDERS = {
    "list": (list, lambda held: held),
    "deque": (collections.deque, lambda held: held),
    "dict of lists": (lambda: {"a": []}, lambda held: held["a"]),
    "defaultdict": (lambda: collections.defaultdict(list), lambda held: held["a"]),
    "tuple": (lambda: Pair(1, ([],)), lambda held: held.second[0]),
    "namespace": (lambda: types.SimpleNamespace(items=[]), lambda held: held.items),
    "slots": (lambda: Slotted([]), lambda held: held.items),
}
each_holder = pytest.mark.parametrize(("make", "items_of"), HOLDERS.values(), ids=HOLDERS)


def compare(body, wrap, begin=lambda ctx: None, objective=lambda ctx: 0, prepare=lambda net: None):
    """Two calls of a layer must give the same results with `wrap` as without."""
    results, x = [], batch()
    for net, run in zip(with_twin(Script(body, a=nn.Linear(6, 6))), (wrap, plain), strict=True):
        given = x.clone().requires_grad_()
        prepare(net)
        with tx.ExtraContext(net) as ctx:
            begin(ctx)
            (run(net, run(net, 1 * given)).sum() + ctx.total_loss() + objective(ctx)).backward()
            with torch.no_grad():
                results.append((given.grad, gradients(net), objective(ctx)))
    close(*results)


@each_kind
@each_holder
def test_detached_memory_is_rewound_in_silence(wrap, make, items_of):
    def body(self, x):
        memory = items_of(tx.get_context(self)["k"])
        y = self.a(x) * (1 + sum(memory))
        memory.append(y.detach().cos())
        return y.sin()

    compare(body, wrap, lambda ctx: ctx.put("k", make()), lambda ctx: len(items_of(ctx["k"])))


@each_kind
@pytest.mark.parametrize("kind", [dict, set])
def test_a_dict_or_set_is_rewound(wrap, kind):
    def body(self, x):
        seen = tx.get_context(self)["k"]
        seen.update({len(seen): None})
        return (self.a(x) * len(seen)).sin()

    compare(body, wrap, lambda ctx: ctx.put("k", kind()), lambda ctx: len(ctx["k"]))


@each_kind
def test_an_object_that_has_not_changed_keeps_its_identity(wrap):
    task = type("Task", (), {})()
    task.names = ["a"]

    def body(self, x):
        return (self.a(x) * (2 if tx.get_context(self)["k"][0] is task else 0)).sin()

    compare(body, wrap, lambda ctx: ctx.put("k", [task]))


@each_holder
def test_an_appended_tensor_that_loses_its_gradient_is_reported(make, items_of):
    def body(self, x):
        items_of(tx.get_context(self)["k"]).append((h := self.a(x)).sin())
        return h

    options = lambda ctx: ctx.put("k", make()), lambda ctx: sum(items_of(ctx["k"])).sum()
    compare(body, non_reentrant, *options)
    with pytest.raises(RuntimeError, match=r"put\('k'\) shares a tensor that gets no gradient"):
        compare(body, reentrant, *options)


SHARED = {
    "nested tuple": (lambda m, x: Pair((m.a(x),), 1), lambda k: k.first[0]),
    "the input": (lambda m, x: x, lambda k: k),
    "a view of the input": (lambda m, x: x[:, :2], lambda k: k),
    "a view of a weight": (lambda m, x: m.a.weight[:2], lambda k: k),
    "under enable_grad": (lambda m, x: torch.enable_grad()(m.a)(x.sin()), lambda k: k),
}


@pytest.mark.parametrize("fetched", ["by the step", "in the next checkpoint"])
@pytest.mark.parametrize(("share", "fetch"), SHARED.values(), ids=SHARED)
def test_a_shared_tensor_has_its_whole_gradient(share, fetch, fetched):
    def body(self, x):
        ctx = tx.get_context(self)
        gain = fetch(ctx["k"]).mean() if "k" in ctx and fetched != "by the step" else 1
        ctx["k"] = share(self, x)
        return (self.a(x) * gain).tanh()

    compare(body, reentrant, objective=lambda ctx: fetch(ctx["k"]).square().sum())


def test_a_shared_input_of_a_checkpoint_whose_output_is_unused():
    model, x = Script(lambda self, x: tx.get_context(self).put("k", x) or x.sin()), batch()
    with tx.ExtraContext(model) as ctx:
        reentrant(model, 2 * x.requires_grad_())
        ctx["k"].sum().backward()
    close(x.grad, torch.full_like(x, 2))


@each_kind
@pytest.mark.parametrize("start", [lambda: 0.0, lambda: torch.zeros(())], ids=["number", "tensor"])
def test_a_running_sum_with_plus_equals(wrap, start):
    def body(self, x):
        tx.get_context(self)["k"] += (h := self.a(x)).square().mean()
        return h.tanh()

    compare(body, wrap, lambda ctx: ctx.put("k", start()), lambda ctx: ctx["k"].square())


@each_kind
def test_a_large_tensor_that_is_changed_in_place_is_reported(wrap):
    model = Script(lambda self, x: (x * tx.get_context(self)["k"].add_(1).mean()).sin())
    with (
        tx.ExtraContext(model) as ctx,
        pytest.raises(RuntimeError, match="'k' has been changed in"),
    ):
        ctx["k"] = memory = torch.zeros(5000)
        wrap(model, batch(requires_grad=True)).sum().backward()
    assert memory.mean() == 1


def test_what_was_detached_is_detached_again_after_backward():
    def body(self, x):
        tx.add_output(self, "h", x.detach().cos())
        tx.get_context(self)["k"] = x.detach().cos()
        return x.sin()

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        reentrant(model, batch(requires_grad=True)).sum().backward()
        assert not ctx.get_outputs()["h"].requires_grad and not ctx["k"].requires_grad


@each_kind
@each_holder
@pytest.mark.parametrize("reads", [True, False])
def test_a_step_without_backward_frees_its_activations(wrap, make, items_of, reads):
    def body(self, x):
        tx.add_metric(self, "m", len(items_of(tx.get_context(self)["k"])) if reads else 1)
        return x.sin()

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        ctx["k"] = make()
        items_of(ctx["k"]).append(wrap(model, batch(requires_grad=True)))
        held = weakref.ref(items_of(ctx["k"])[0])
    gc.collect()
    assert held() is None


@each_kind
@pytest.mark.parametrize("inner", [tx.inject_losses, lambda net: tx.inject_losses(net.a)])
def test_checkpoints_around_an_injection(wrap, inner):
    def share(module, args, h):
        tx.get_context(module)["k"] = h.sin() * tx.get_context(module).get("k", 1.0)
        tx.add_output(module, "h", h.cos())

    def prepare(net):
        tx.tap(net, "a", share, losses={"e": lambda module, args, h: h.square().mean()})
        inner(net)

    objective = lambda ctx: ctx["k"].sum() + ctx.get_outputs()["h"].sum()  # noqa: E731
    compare(lambda self, x: self.a(x).tanh(), wrap, objective=objective, prepare=prepare)


@each_kind
@pytest.mark.parametrize("with_context", [True, False])
def test_a_tap_under_with_extras_is_put_back(wrap, with_context):
    model, x = nn.Sequential(nn.Identity(), nn.Tanh()), batch(requires_grad=True)
    wrapped = tx.with_extras(model)
    block = tx.ExtraContext(model) if with_context else torch.enable_grad()
    with tx.tap(model, "0", lambda module, args, y: 3 * y), block:
        y = wrap(lambda x: wrapped(x)[0], x)
    y.sum().backward()
    close(x.grad, 3 * (1 - y.square()))


def test_extras_cannot_leave_a_reentrant_checkpoint():
    model = Script(lambda self, x: tx.add_loss(self, "z", x.sum()) or x.sin())
    y, _ = reentrant(tx.with_extras(model), batch(requires_grad=True))
    with pytest.raises(RuntimeError, match="losses from with_extras get no gradient"):
        y.sum().backward()


@each_kind
@pytest.mark.parametrize("quiet", ["inference_mode", "paused"])
def test_a_teacher_inside_the_checkpoint_and_backward_after_the_block(wrap, quiet):
    def teach(self, x):
        tx.add_loss(self, "z", x.sum())
        return x * tx.get_context(self)["gain"]

    def body(self, x):
        with torch.inference_mode() if quiet != "paused" else ctx.paused(self.teacher):
            target = self.teacher(x.detach())
        return (x * target.clone()).sin()

    model, x = Script(body, teacher=Script(teach)), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 3.0
        y = wrap(model, x)
    y.sum().backward()
    close(x.grad, 3 * x * (3 * x * x).cos())


@each_kind
def test_a_replay_has_the_ignore_of_its_first_pass(wrap):
    def body(self, x):
        tx.add_loss(self, "z", lambda: x.exp().sum())
        return x.sin()

    model, x = Script(body), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        total = wrap(model, x).sum() + ctx.total_loss()
        with ctx.paused():  # which makes the context ignore everything
            total.backward()
    close(x.grad, x.cos() + x.exp())


def test_a_slot_that_gets_two_gradients():
    def gain(self, x):
        return (x * tx.get_context(self)["k"]).sin()

    def run(net, wrap):
        with tx.ExtraContext(net):
            wrap(net[1], wrap(net[1], wrap(net[0], x))).sum().backward()
        return gradients(net)

    first = Script(
        lambda self, x: tx.get_context(self).put("k", self.a(x)) or 2 * x, a=nn.Linear(6, 6)
    )
    (model, twin), x = with_twin(nn.Sequential(first, Script(gain))), batch(requires_grad=True)
    close(run(model, reentrant), run(twin, plain))


def test_a_gradient_that_comes_too_late():
    model = Script(lambda self, x: tx.get_context(self).put("k", x.cos()) or x.sin())
    with tx.ExtraContext(model) as ctx:
        reentrant(model, batch(requires_grad=True)).sum().backward()
        with pytest.raises(RuntimeError, match=r"put\('k'\).*did not arrive before"):
            ctx["k"].sum().backward()


def test_watch_beside_gradient_report():
    model = Script(lambda self, x: 3 * tx.watch(self, "h", self.a(x)), a=nn.Linear(6, 6))
    with tx.ExtraContext(model) as ctx:
        loss = non_reentrant(model, batch()).sum()
        ctx.gradient_report(loss)
        assert ctx.get_gradients(allow_unused=True) == {"h": [None]}
        loss.backward()
        close(ctx.get_gradients(), {"h": [torch.full((4, 6), 3.0)]})


@each_kind
@pytest.mark.cpu_only("a device has one autograd thread, which would wait for itself")
def test_a_recomputation_may_wait_for_another_on_a_second_thread(wrap):
    def slope(x):
        with torch.enable_grad():
            point, found = x.detach().requires_grad_(), []
            y = non_reentrant(model, point).sum()
        thread = threading.Thread(
            target=lambda: found.extend(torch.autograd.grad(y, point)), daemon=True
        )
        thread.start()
        thread.join(20)
        return (x * found[0]).sin()

    model = Script(lambda self, x: x.square() * tx.get_context(self)["gain"])
    x = batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 0.5
        y = wrap(slope, x)
    y.sum().backward()
    close(x.grad, x * (x * x).cos())


def test_a_recomputation_leaves_another_threads_put_alone():
    def body(self, x):
        if tx.is_recomputing():
            thread = threading.Thread(target=ctx.put, args=("other", 1))
            thread.start()
            thread.join()
        return (x * tx.get_context(self)["gain"]).sin()

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 2.0
        reentrant(model, batch(requires_grad=True)).sum().backward()
        assert ctx["other"] == 1


def test_work_is_linear_in_the_terms_of_one_reentrant_checkpoint():
    def work_for(terms):
        def body(self, x):
            for _ in range(terms):
                tx.add_loss(self, "z", x.sum())
            return x.sin()

        model, x = Script(body), batch(requires_grad=True)
        with tx.ExtraContext(model) as ctx:
            return calls_made(lambda: (reentrant(model, x).sum() + ctx.total_loss()).backward())

    work_for(1)  # imports
    assert work_for(200) < 4.4 * work_for(50)


class Codebook(nn.Module):
    """The way that the manual shows: the forward records, and the step updates after backward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, 6))

    def forward(self, x):
        chosen = nn.functional.one_hot(torch.cdist(x, self.codes).argmin(-1), 4).to(x.dtype)
        tx.add_metric(self, "sums", chosen.T @ x, op="sum")
        tx.add_metric(self, "counts", chosen.sum(0), op="sum")
        return (x + (chosen @ self.codes - x).detach()).sin()


@each_kind
def test_a_codebook_that_is_updated_after_backward(wrap):
    (model, twin), inputs = (
        with_twin(nn.Sequential(nn.Linear(6, 6), Codebook())),
        [batch(), batch()],
    )
    for net, run in ((model, wrap), (twin, plain)):
        for x in inputs:
            with tx.ExtraContext(net) as ctx:
                run(net, x.requires_grad_()).sum().backward()
                found = ctx.get_metrics()
            used = found["counts"] > 0
            means = found["sums"][used] / found["counts"][used, None]
            net[1].codes[used] = net[1].codes[used].lerp(means, 0.5)
    close((gradients(model), model[1].codes), (gradients(twin), twin[1].codes))


def test_a_graph_that_two_reentrant_checkpoints_share_is_named():
    model, x = Script(lambda self, x: x * tx.get_context(self)["k"]), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match="object 'k' has a graph"):
        ctx["k"] = x.sin()
        reentrant(model, reentrant(model, x)).sum().backward()
