"""A tap's gradient is that of `retain_grad()` on the same tensor."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.observed import (
    LAYOUTS,
    Inner,
    check_tapped_gradients,
    dtensor_gradients,
    kinds_of_checkpoint,
    layers,
    retained,
    router,
    sequences,
)
from tests.helpers.threads import run_threads
from tests.models import Script, batch, close, gradients, with_twin

each_checkpoint = pytest.mark.parametrize("kind", kinds_of_checkpoint())


@each_checkpoint
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout, kind):
    if kind == "selective" and "in place" in layout:
        pytest.skip("torch refuses a change to a tensor that a selective checkpoint has saved")
    model, twin = layers(layout, kind)
    tx.tap(model, Inner, gradients="h")
    check_tapped_gradients(model, twin)


@pytest.mark.needs_torch(2, 5)
def test_dtensors(ranks):
    ranks(dtensor_gradients)


@each_checkpoint
def test_functions_pick_the_tensors(kind):
    (model, twin), x = layers("used inside and outside", kind, 1), sequences()
    seen = []
    twin[0].inner.register_forward_hook(lambda module, args, y: seen.extend([args[0], y[1]]))
    expected = torch.autograd.grad(twin(x).square().sum(), seen)
    picks = {"x": lambda m, args, y: args[0], "p": lambda m, args, y: y[1], "no": lambda *_: None}
    with tx.tap(model, Inner, gradients=picks), tx.ExtraContext(model) as ctx:
        model(x).square().sum().backward()
        close(ctx.get_gradients(), {"x": [expected[0]], "p": [expected[1]]})


def test_a_module_that_returns_its_input_gets_only_what_flows_through_it():
    model, x = Script(lambda self, x: 2 * self.same(x) + 3 * x, same=nn.Identity()), sequences()
    with tx.tap(model, "same", gradients="h"), tx.ExtraContext(model) as ctx:
        model(x).sum().backward()
        close(ctx.get_gradients(), {"h": [torch.full_like(x, 2)]})


def test_a_parameter_gets_each_calls_own_backward_and_keeps_no_hook():
    model, x = nn.Linear(6, 2), batch()
    tx.tap(model, "", gradients={"bias": lambda module, args, y: module.bias})
    with tx.ExtraContext(model) as ctx:
        for rows in (1, 3):
            model(x[:rows]).sum().backward()
        close(ctx.get_gradients(), {"bias": [torch.ones(2), torch.full((2,), 3.0)]})
    assert not model.bias._backward_hooks


def test_a_frozen_module_with_several_outputs_gives_the_whole_gradient():
    model, x = Inner(router).requires_grad_(False), batch()
    logits = model.linear(x).requires_grad_()
    (logits * logits.softmax(-1)).sum().backward()
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        torch.mul(*model(x)).sum().backward()
        close(ctx.get_gradients()["h"], [logits.grad])
    assert not x.requires_grad


def test_a_frozen_module_with_several_outputs_and_no_floating_input_is_refused():
    model = Inner(lambda self, ids: router(self, ids.float())).requires_grad_(False)
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        torch.mul(*model(batch().long())).sum().backward()
        with pytest.raises(RuntimeError, match=r"'h' cannot be seen whole.*requires_grad_"):
            ctx.get_gradients()


@pytest.mark.parametrize("kind", ["none", "non-reentrant"])
def test_a_penalty_on_the_gradient_trains(kind):
    (model, twin), x = layers("used inside and outside", kind), sequences()
    seen = retained(twin, ["0.inner"])["0.inner"]
    torch.autograd.grad(twin(x).sum(), seen, create_graph=True)[0].square().sum().backward()
    with tx.tap(model, "0.inner", gradients="h"), tx.ExtraContext(model) as ctx:
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
        ctx.get_gradients()["h"][0].square().sum().backward()
    close(gradients(model), gradients(twin))


def test_a_gradient_with_a_graph_is_freed_with_its_block():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), batch(requires_grad=True)
    gc.disable()
    try:
        with tx.tap(model, "0", gradients="h"), tx.ExtraContext(model) as ctx:
            y = model(x)
            torch.autograd.grad(y.sum(), x, create_graph=True)
            (call,) = ctx._collector.gradients.calls.values()
            kept, call = weakref.ref(call.gradient), None
        assert kept() is None and y.grad_fn is not None
    finally:
        gc.enable()


def test_a_vectorized_jacobian_is_right_and_its_gradient_is_refused():
    model, x = nn.Linear(6, 2), torch.randn(6)
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        close(torch.autograd.functional.jacobian(model, x, vectorize=True), model.weight)
        with pytest.raises(RuntimeError, match="'h' cannot be seen whole: it came from a batched"):
            ctx.get_gradients(allow_unused=True)


def test_a_transform_is_refused_by_the_name_of_the_call():
    model = nn.Linear(6, 2)
    tx.tap(model, "", gradients="h")
    with tx.ExtraContext(model), pytest.raises(RuntimeError, match=r"tap\(gradients='h'\) cannot"):
        torch.func.jacrev(model)(torch.randn(6))


def test_a_call_that_backward_does_not_reach():
    model = Script(lambda self, x: [tx.watch(self, "unused", x), tx.watch(self, "used", x)][1])
    with tx.ExtraContext(model) as ctx:
        model(torch.ones(2)).sum().backward()
        for read in (ctx.get_gradients, ctx.pop_gradients):
            with pytest.raises(RuntimeError, match=r"'unused'.*that result is not used"):
                read()
        close(ctx.get_gradients(allow_unused=True), {"unused": [None], "used": [torch.ones(2)]})


@pytest.mark.parametrize("kind", ["none", "non-reentrant", "reentrant"])
def test_popping_for_each_class_of_each_batch(kind):
    model, twin = layers("plain", kind)
    seen = retained(twin, ["0.inner"])["0.inner"]
    tx.tap(model, "0.inner", outputs="h", gradients="h", metrics={"m": lambda *_: 1.0})
    with tx.ExtraContext(model) as ctx:
        ctx["kept"] = 1
        for x in (sequences(2), sequences(3)):
            ours, theirs = model(x), twin(x)
            for label in range(2):
                ours[..., label].sum().backward(retain_graph=True)
                expected = torch.autograd.grad(
                    theirs[..., label].sum(), seen[-1], retain_graph=True
                )
                close(ctx.pop_gradients(), {"h": list(expected)})
            close(ctx.pop_outputs(by_module=True), {"0.inner/h": seen[-1][None]})
        assert (ctx.get_outputs(), ctx.get_metrics("sum"), ctx["kept"]) == ({}, {"m": 2}, 1)


def test_a_loop_that_pops_keeps_no_calls():
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        for _ in range(50):
            tx.watch(model, "h", torch.ones(())).backward()
            assert ctx.pop_gradients() == {"h": [1]}
        if torch.__version__ >= "2.5":  # before, a hook cannot tell that its pass is the last
            assert len(ctx._collector.gradients.calls) <= 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_from_before_clear_lands_nowhere(reentrant):
    model, x = Script(lambda self, x: tx.watch(self, "x", x).sin()), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        before = checkpoint(model, 2 * x, use_reentrant=reentrant)
        ctx.clear()
        (checkpoint(model, x, use_reentrant=reentrant) + before).sum().backward()
        close(ctx.get_gradients(), {"x": [x.cos()]})


def test_threads_that_take_turns_inside_reentrant_checkpoints():
    model, turn, results = nn.Identity(), threading.Barrier(2, timeout=20), {}

    def work(factor):
        def body(x):
            for step in (1, 2):
                x = step * tx.watch(model, str(factor), x)
                if not tx.is_recomputing():
                    turn.wait()
            return factor * x

        results[factor] = checkpoint(body, torch.ones((), requires_grad=True), use_reentrant=True)

    with tx.ExtraContext(model) as ctx:
        run_threads(lambda: work(3), lambda: work(5))
        sum(results.values()).backward()
        assert ctx.get_gradients() == {"3": [6, 6], "5": [10, 10]}


def test_the_summary_marks_a_gradient_that_is_not_finite():
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        tx.watch(model, "unused", torch.ones(2))
        tx.watch(model, "h", tx.watch(model, "root", torch.zeros(2)).sqrt()).sum().backward()
        assert [" ".join(line.split()) for line in ctx.summary().splitlines()[1:]] == [
            "unused - gradient 1 1 not reached",
            "root - gradient 1 shape (2,) <- non-finite",
            "h - gradient 1 shape (2,)",
        ]


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ({"h": "output"}, "the gradient 'h' must be a string that maps to a function"),
        ({"h": lambda m, args, y: y.argmax()}, r"tap\(gradients='h'\) needs a floating-point"),
        ({"h": lambda m, args, y: (y, y)}, "needs a floating-point tensor, not tuple"),
    ],
)
def test_bad_picks(picks, message):
    model = nn.Identity()
    with pytest.raises(TypeError, match=message), tx.tap(model, "", gradients=picks):  # noqa: SIM117
        with tx.ExtraContext(model):
            model(batch())


@pytest.mark.needs_torch(2, 3, reason="float16 on the CPU")
@pytest.mark.parametrize("weight", [1e-9, 1e-5, 1e3])
def test_gradient_report_under_float16(weight):
    (model, twin), x = with_twin(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 2))), batch(512)
    pulls = torch.autograd.grad(twin[0](x).square().mean(), list(twin[0].parameters()))
    tx.tap(model, "0", losses={"z": lambda module, args, y: y.float().square().mean()})
    with tx.ExtraContext(model) as ctx:
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        row = ctx.gradient_report(loss, {"z": weight})["z"]
        ctx.total_loss()
    expected = weight * torch.cat([pull.flatten() for pull in pulls]).norm().item()
    assert row.norm == pytest.approx(expected, rel=0.01, abs=0)
