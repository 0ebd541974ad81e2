"""A recomputation sees just what its first pass saw."""

import contextlib
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.recompute import SCENES, check_scenes
from tests.models import (
    Script,
    Stack,
    batch,
    close,
    collect_garbage,
    gradients,
    is_unbound,
    with_twin,
)

each_kind = pytest.mark.parametrize(
    "reentrant", [True, pytest.param(False, marks=pytest.mark.needs_torch(2, 8))]
)


@each_kind
@pytest.mark.parametrize("second", SCENES)
@pytest.mark.parametrize("first", SCENES)
def test_the_context_of_the_first_pass_or_none(first, second, reentrant):
    check_scenes(first, second, reentrant)


@each_kind
def test_a_context_found_in_the_attribute(reentrant):
    def body(self, x):
        return (x * getattr(self, "extra_context", {}).get("gain", 1.0)).sin()

    model, x = nn.Sequential(Script(body)), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 3.0
        y = checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    close(x.grad, 3 * (3 * x).cos())
    assert is_unbound(model)


@each_kind
def test_a_pause_inside_the_checkpoint(reentrant):
    def both(x):
        with tx.get_context(model).paused():
            x = model(x)
        return model(x)

    (model, twin), x = with_twin(Stack()), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        total = checkpoint(both, x, use_reentrant=reentrant).sum() + ctx.total_loss()
    y, aux, _ = twin.terms(twin.terms(x)[0])
    torch.autograd.backward([total, y.sum() + aux])
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_is_recomputing(reentrant):
    seen = []

    def forward(x):
        seen.append(tx.is_recomputing())
        return x.sin()

    x = batch(requires_grad=True)
    y = forward(x) if reentrant is None else checkpoint(forward, x, use_reentrant=reentrant)
    x.register_hook(lambda gradient: Script(lambda self, x: forward(x))(gradient))
    y.sum().backward()
    assert seen == ([False, False] if reentrant is None else [False, True, False])


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_real_forward_in_a_backward_hook_records(reentrant):
    """Cached ranking losses work this way."""

    def real_step(gradient):
        with torch.enable_grad():
            (model(x).sum() + ctx.pop_loss()).backward()

    (model, twin), x = with_twin(Stack(reentrant=reentrant)), batch(requires_grad=True)
    trigger = torch.ones((), requires_grad=True) * 1
    trigger.register_hook(real_step)
    with tx.ExtraContext(model) as ctx:
        trigger.backward()
        assert len(ctx.losses["aux"]) == 2
    y, aux, _ = twin.terms(x)
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))


@each_kind
@pytest.mark.parametrize("holder", ["list", "object"])
def test_shared_activations_are_freed(reentrant, holder):
    def body(self, x):
        return x.sin() * len(getattr(tx.get_context(self)["skips"], "items", "one"))

    model, skips = Script(body), []
    with tx.ExtraContext(model) as ctx:
        ctx["skips"] = skips if holder == "list" else types.SimpleNamespace(items=skips)
        skips.append(checkpoint(model, batch(requires_grad=True), use_reentrant=reentrant))
    if holder == "object":
        if torch.__version__ < "2.4":
            pytest.skip("this torch cannot tell a last backward")
        skips[0].sum().backward()
    held = weakref.ref(skips[0])
    del skips, ctx
    collect_garbage()
    assert held() is None


@each_kind
def test_a_shared_list_is_rewound(reentrant):
    def body(self, x):
        seen = tx.get_context(self)["seen"]
        seen.append(1)
        return (x * len(seen)).sin()

    model, x = Script(body), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        ctx["seen"] = []
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        assert ctx["seen"] == [1]
    close(x.grad, x.cos())


@each_kind
@pytest.mark.parametrize("setting", ["plain", "paused", "injected", "in the next block"])
@pytest.mark.cpu_only("it traces the thread that calls backward")
def test_backward_is_linear_in_the_number_of_checkpoints(reentrant, setting):
    def lines_run(depth):
        model, count = Stack(depth, reentrant=reentrant), [0]
        if setting == "injected":
            tx.inject_losses(model)
        ctx = tx.ExtraContext(model)
        with ctx, ctx.paused() if setting == "paused" else contextlib.nullcontext():
            total = model(batch(requires_grad=True)).sum() + ctx.total_loss()

        def trace(frame, event, arg):
            count[0] += 1
            return trace if frame.f_globals["__name__"].startswith("torchextractx") else None

        with tx.ExtraContext(model) if setting == "in the next block" else contextlib.nullcontext():
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                # On torch's own engine: --backward-on-thread would use an untraced thread.
                engine = torch.autograd.Variable._execution_engine
                getattr(engine, "engine", engine).run_backward(
                    (total,), (torch.ones(()),), False, False, (), True, True
                )
            finally:
                sys.settrace(before)
        return count[0]

    assert 3 < lines_run(40) / lines_run(10) < 4.2
