"""A forward that some other `autograd.Function` runs again is right, or is refused."""

import contextlib
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import check_rows, retained
from tests.helpers.reruns import UNKNOWN, Offloading, Reversed, WithSetup, by_saved_hooks, plain
from tests.models import Script, batch, close, gradients, with_twin

each_function = pytest.mark.parametrize("wrap", UNKNOWN.values(), ids=UNKNOWN)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        tx.add_metric(self, "rows", len(x), "sum")
        return (super().forward(x) * tx.get_context(self).get("gain", 1.0)).sin()


def steer(module, args, output):
    return 3 * output


@each_function
def test_inside_the_block_it_is_exact_and_records_once(wrap):
    (model, twin), x = with_twin(nn.Sequential(Gain())), batch(requires_grad=True)
    for net, run in ((model, wrap), (twin, plain)):
        with tx.tap(net, "0", steer), tx.ExtraContext(net) as ctx:
            ctx["gain"] = torch.full((6,), 2.0)
            run(net, x).sum().backward()
            assert ctx.get_metrics() == {"rows": 4}
    close(gradients(model), gradients(twin))


@each_function
@pytest.mark.parametrize("later", ["no context", "the next context"])
def test_a_shared_object_after_the_block_is_refused(wrap, later):
    model = Gain().eval()
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 2.0
        y = wrap(model, batch(requires_grad=True))
    block = tx.ExtraContext(model) if later == "the next context" else contextlib.nullcontext()
    with block, pytest.raises(RuntimeError, match=r"shared object 'gain'.*backward inside"):
        y.sum().backward()


@each_function
@pytest.mark.parametrize("change", ["closed", "paused", "removed"])
def test_a_tap_that_no_longer_runs_is_refused(wrap, change):
    if (wrap, change) == (WithSetup.apply, "removed"):
        pytest.skip("no code of ours is left to run, as the manual says")
    model = nn.Sequential(nn.Linear(6, 6))
    with contextlib.ExitStack() as stack:
        handle, ctx = tx.tap(model, "0", steer), stack.enter_context(tx.ExtraContext(model))
        y = wrap(model, batch(requires_grad=True))
        changes = {"closed": stack.close, "removed": handle.remove}
        changes.get(change, lambda: stack.enter_context(ctx.paused()))()
        with pytest.raises(RuntimeError, match="the tap on a Linear is not as it was"):
            y.sum().backward()


@each_function
def test_what_does_not_depend_on_the_context_may_run_after_it(wrap):
    (model, twin), x = with_twin(nn.Sequential(Gain())), batch(requires_grad=True)
    with tx.tap(model, "0", metrics={"m": lambda *_: 1.0}), tx.ExtraContext(model) as ctx:
        ctx["unrelated"] = 1
        y = wrap(model, x)
    (y + twin.eval()(x)).sum().backward()
    close(gradients(model), gradients(twin))


def test_a_forward_without_a_context_is_rerun_without_one():
    (model, twin), x = with_twin(Gain().eval()), batch(requires_grad=True)
    total = (Offloading.apply(model, x) + twin(x)).sum()
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 2.0
        total.backward()
    close(gradients(model), gradients(twin))


def test_asking_for_a_context_that_has_closed_is_refused():
    model = Script(lambda self, x: x * (2 if tx.get_context(self).active else 1))
    with tx.ExtraContext(model):
        y = Offloading.apply(model, batch(requires_grad=True))
    with pytest.raises(RuntimeError, match="`active` in a Script"):
        y.sum().backward()


@each_function
@pytest.mark.parametrize("retain_graph", [False, True])
def test_shared_objects_that_have_moved_on(wrap, retain_graph):
    def step(net, run):
        with tx.ExtraContext(net) as ctx:
            total = 0
            for gain in (2.0, 3.0):
                ctx["gain"] = gain
                total = total + run(net, x).sum()
            total.backward(retain_graph=retain_graph)

    (model, twin), x = with_twin(Gain()), batch(requires_grad=True)
    if wrap == WithSetup.apply:
        with pytest.raises(RuntimeError, match=r"'gain'.*a key of its own"):
            step(model, wrap)
    else:
        step(model, wrap), step(twin, plain)
        close(gradients(model), gradients(twin))


class Passing(nn.Linear):
    """Uses the mask that the layer before it has put, and puts one of its own."""

    def __init__(self, takes, gives):
        super().__init__(6, 6)
        self.takes, self.gives = takes, gives

    def forward(self, x):
        ctx = tx.get_context(self)
        y = super().forward(x) * ctx.get(self.takes, True)
        ctx[self.gives] = y > 0
        return y + x


@pytest.mark.parametrize("keys", ["abcd", "aaaa"])
def test_a_reversible_network(keys):
    model, twin = with_twin(nn.Sequential(*map(Passing, keys[:3], keys[1:])))
    x, is_right = batch(requires_grad=True), keys == "abcd"
    told = contextlib.nullcontext() if is_right else pytest.raises(RuntimeError, match="'a'")
    with tx.ExtraContext(model), tx.ExtraContext(twin), told:
        (Reversed.apply(model, x) + twin(x)).sum().backward()
        close(gradients(model), gradients(twin))


def test_a_closure_records_once():
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        body = lambda x: tx.add_metric(model, "calls", 1, "sum") or x.sin()  # noqa: E731
        Offloading.apply(body, batch(requires_grad=True)).sum().backward()
        assert ctx.get_metrics() == {"calls": 1}


def test_a_monitor():
    (model, twin), x = (
        with_twin(nn.Sequential(nn.Linear(6, 6), nn.Tanh())),
        batch(requires_grad=True),
    )
    seen = retained(twin, ["0"])
    with tx.monitor(model, "0"), tx.ExtraContext(model) as ctx:
        (Offloading.apply(model, x) + twin(x)).sum().backward()
        check_rows(ctx.get_stats(), seen)


@pytest.mark.parametrize("uses_activation", [False, True])
def test_a_loss_under_enable_grad(uses_activation):
    def body(self, x):
        h = self.linear(x)
        with torch.enable_grad():
            other = h.mean() if uses_activation else 0.5
            tx.add_loss(self, "penalty", (self.linear.weight * other).square().sum())
        return h

    (model, twin), x = with_twin(Script(body, linear=nn.Linear(6, 6))), batch(requires_grad=True)
    told = pytest.raises(RuntimeError, match=r"add_loss\('penalty'\).*gets no gradient")
    with told if uses_activation else contextlib.nullcontext():
        for net, run in ((model, Offloading.apply), (twin, plain)):
            with tx.ExtraContext(net) as ctx:
                (run(net, x).sum() + ctx.total_loss()).backward()
        close(gradients(model), gradients(twin))


def test_gradient_report_refuses_and_leaves_grad_alone():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match=r"writes to \.grad"):
        ctx.gradient_report(model[1](Offloading.apply(model[0], batch(requires_grad=True))).sum())
    assert gradients(model) == [None] * 4


@pytest.mark.parametrize("change", ["replaced", "in place", "removed", "added", "closed"])
def test_a_checkpoint_that_cannot_be_rewound_refuses_a_changed_object(change):
    model, gain = Gain().eval(), torch.tensor(2.0)
    with contextlib.ExitStack() as stack:
        ctx = stack.enter_context(tx.ExtraContext(model))
        if change != "added":
            ctx["gain"] = gain
        y = by_saved_hooks(model, batch(requires_grad=True))
        changes = {"in place": gain.neg_, "removed": lambda: ctx.pop("gain"), "closed": stack.close}
        changes.get(change, lambda: ctx.put("gain", 3.0))()
        with pytest.raises(RuntimeError, match="shared object 'gain' is not as it was"):
            y.sum().backward()


def test_a_checkpoint_that_cannot_be_rewound_is_exact_with_what_it_shares_itself():
    def share(self, x):
        tx.get_context(self)["gain"] = x.mean() * tx.get_context(self)["step"]
        return x.tanh()

    model, twin = with_twin(nn.Sequential(Script(share), Gain()))
    x = batch(requires_grad=True)
    for net, run in ((model, by_saved_hooks), (twin, plain)):
        with tx.ExtraContext(net) as ctx:
            for step in (1, 2):
                ctx["step"] = step
                (run(net, x) + run(net, 2 * x)).sum().backward()
    close(gradients(model[1]), gradients(twin[1]))


each_unrewound = pytest.mark.parametrize("run", [by_saved_hooks, WithSetup.apply])


def scaled_by(read):
    return Script(lambda self, x: (x * float(read(tx.get_context(self)["k"]))).sin())


@each_unrewound
@pytest.mark.parametrize("size", [1, 2**21 + 1])
@pytest.mark.parametrize("change", ["none", "replaced", "in place"])
def test_an_array_that_cannot_be_rewound_is_checked(run, size, change):
    model, x = scaled_by(lambda box: box.table[-1]), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        box = ctx["k"] = types.SimpleNamespace(table=np.full(size, 2.0))
        y = run(model, x).sum()
        if change == "none":
            y.backward()
            close(x.grad, 2 * (2 * x).cos())
            return
        box.table = box.table.copy() if change == "replaced" else box.table
        box.table[-1] = 3
        with pytest.raises(RuntimeError, match="shared object 'k' is not as it was"):
            y.backward()


GENERATORS = {
    "python": (random.Random, random.Random.random),
    "numpy": (np.random.default_rng, lambda generator: generator.random()),
    "torch": (torch.Generator, lambda generator: torch.rand((), generator=generator, device="cpu")),
}


@each_unrewound
@pytest.mark.parametrize(("make", "draw"), GENERATORS.values(), ids=GENERATORS)
def test_a_generator_that_cannot_be_rewound_is_refused_once_it_has_drawn(run, make, draw):
    idle, drawing, x = scaled_by(lambda _: 2), scaled_by(draw), batch(requires_grad=True)
    with tx.ExtraContext(nn.ModuleList([idle, drawing])) as ctx:
        ctx["k"] = make()
        run(idle, x).sum().backward()
        close(x.grad, 2 * (2 * x).cos())
        with pytest.raises(RuntimeError, match="shared object 'k' is not as it was"):
            run(drawing, x).sum().backward()


@each_unrewound
def test_an_object_too_deep_to_check_is_refused(run):
    nested = bottom = [2.0]
    for _ in range(100):
        nested = [nested]
    model = scaled_by(lambda _: bottom[0])
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match="shared object 'k'"):
        ctx["k"] = nested
        run(model, batch(requires_grad=True)).sum().backward()


@each_unrewound
@pytest.mark.parametrize("another_forward", [False, True])
def test_each_backward_of_a_pass_that_cannot_be_rewound_is_checked(run, another_forward):
    model, x = scaled_by(float), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["k"] = float("2")
        first, second = run(model, x).sum(), run(model, x).sum()
        ctx["k"] = float("2")  # another object, and the same number
        first.backward()
        close(x.grad, 2 * (2 * x).cos())
        ctx["k"] = 3.0
        if another_forward:
            run(model, x)
        with pytest.raises(RuntimeError, match="shared object 'k' is not as it was"):
            second.backward()


@each_unrewound
def test_a_rerun_that_cannot_be_rewound_leaves_the_shared_objects_alone(run):
    def share(self, x):
        tx.get_context(self)["latest"] = x.detach()
        return x.sin()

    model, x = Script(share), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        run(model, run(model, x)).sum().backward()
        close(ctx["latest"], x.sin())
