"""Blocks, hooks, users' extensions, and how long saved activations live."""

import copy
import gc
import io
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import collect_garbage
from torchextractx.backward import (
    CTX,
    BackpropExtension,
    BatchGrad,
    GradStats,
    Variance,
    extend,
    extensions,
)

from .oracle import Net, check


@pytest.fixture
def model():
    return extend(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))


def step(model):
    model(torch.randn(5, 3)).square().sum().backward()


def state():
    return CTX.get_active_exts(), CTX.get_extension_hook(), CTX.get_debug(), CTX.get_retain_graph()


def test_blocks_nest_and_restore():
    first, second = BatchGrad(), Variance()
    with extensions(first, extension_hook=id, debug=True, retain_graph=True):
        with pytest.raises(KeyError), extensions(second):
            assert state() == ((second,), None, False, False)
            assert CTX.is_extension_active(BatchGrad, Variance)
            assert not CTX.is_extension_active(BatchGrad)
            raise KeyError
        assert state() == ((first,), id, True, True)
    assert state() == ((), None, False, False)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((BatchGrad,), {}, r"write BatchGrad\(\)"),
        (([BatchGrad()],), {}, "Expected a BackpropExtension"),
        ((BatchGrad(),), {"extension_hook": 3}, "function of one module"),
    ],
)
def test_bad_arguments_change_nothing(args, kwargs, message):
    with pytest.raises(TypeError, match=message), extensions(*args, **kwargs):
        pass
    assert state() == ((), None, False, False)


def test_nothing_is_computed_outside_a_block(model):
    step(model)
    assert not hasattr(model[0].weight, "grad_batch")


def test_the_hook_runs_once_for_each_module_after_its_extensions(model):
    seen = []

    def hook(module):
        seen.append((module, [len(p.grad_batch) for p in module.parameters()]))

    with extensions(BatchGrad(), extension_hook=hook):
        step(extend(model))
    assert seen == [(model[2], [5, 5]), (model[1], []), (model[0], [5, 5]), (model, [5] * 4)]


def test_the_hook_waits_for_all_calls_of_a_module():
    model, seen = extend(Net(lambda m, x: m.fc(m.fc(x)), fc=nn.Linear(3, 3))), []
    with extensions(BatchGrad(), extension_hook=seen.append):
        step(model)
    assert seen == [model.fc, model]


def test_debug_logs_each_step_without_any_logging_setup(model, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torchextractx.backward"), "propagate", False)
    with extensions(BatchGrad()):
        step(model)
    assert not capsys.readouterr().err
    with extensions(BatchGrad(), extension_hook=id, debug=True):
        step(model)
    lines = capsys.readouterr().err.splitlines()
    assert "Running BatchGrad on parameter '2.weight'" in lines
    assert "Running the extension hook on module '1' (Tanh)" in lines


def test_a_users_extension(model):
    calls = {}

    class Mine(BackpropExtension):
        savefield = "total"

        def on_module(self, module, inputs, grad_outputs):
            calls[module] = inputs, grad_outputs

        def on_parameter(self, parameter, gradients):
            return gradients.stacked().sum(0)

    x = torch.randn(5, 3)
    with extensions(Mine()):
        (3 * model(x)).sum().backward()
    assert_close(calls[model[0]][0], (x,))
    assert_close(calls[model[2]][1], (torch.full((5, 2), 3.0),))
    assert_close(model[0].weight.total, model[0].weight.grad)


def test_a_failed_backward_does_not_disturb_the_next(model):
    def fail(grad):
        raise KeyError

    hidden = model[:2](torch.randn(7, 3))
    hidden.register_hook(fail)
    with extensions(BatchGrad()):
        with pytest.raises(KeyError):
            model[2](hidden).sum().backward()
        model.zero_grad()
        step(model)
    assert len(model[2].weight.grad_batch) == 5
    assert_close(model[2].weight.grad_batch.sum(0), model[2].weight.grad)


def test_retain_graph_allows_another_backward(model):
    loss = model(torch.randn(5, 3)).sum()
    with extensions(BatchGrad(), retain_graph=True):
        loss.backward(retain_graph=True)
    first = model[0].weight.grad_batch
    with extensions(BatchGrad()):
        (2 * loss).backward(retain_graph=True)
        assert_close(model[0].weight.grad_batch, 2 * first)
        with pytest.raises(RuntimeError, match=r"'0' \(Linear\).*retain_graph=True"):
            loss.backward()
    assert not hasattr(model[0].weight, "grad_batch")


@pytest.mark.parametrize("ending", ["extensions", "plain", "dropped"])
def test_saved_activations_are_freed_without_the_garbage_collector(model, ending):
    gc.disable()
    try:
        hidden = model[:2](torch.randn(5, 3))
        storage = StorageWeakRef(hidden.untyped_storage())
        loss = model[2](hidden).sum()
        del hidden
        assert not storage.expired()
        if ending == "dropped":
            del loss
        else:
            with extensions(*[BatchGrad()] * (ending == "extensions")):
                loss.backward()
        assert storage.expired()
    finally:
        gc.enable()


def test_an_extended_model_can_be_collected():
    model = extend(nn.Linear(3, 2))
    with extensions(BatchGrad()):
        step(model)
    alive = weakref.ref(model.weight)
    del model
    collect_garbage()
    assert alive() is None


def test_an_unused_parameter_keeps_no_result_of_an_earlier_step():
    model = extend(Net(lambda m, x, i: m.heads[i](x), heads=nn.ModuleList()))
    model.heads.extend([nn.Linear(3, 1), nn.Linear(3, 1)])
    extend(model)
    for head in range(2):
        model.zero_grad()
        with extensions(BatchGrad()):
            model(torch.randn(4, 3), head).sum().backward()
    assert [hasattr(head.weight, "grad_batch") for head in model.heads] == [False, True]


def test_remove_hooks_undoes_everything_and_extend_works_again(model):
    twin, seen = copy.deepcopy(model), []
    CTX.add_hook_handle(model.register_forward_hook(lambda *_: seen.append(1)))
    CTX.remove_hooks()
    for one in (model, twin):
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in one.modules())
        with pytest.raises(RuntimeError, match="computed nothing"), extensions(BatchGrad()):
            step(one)
        assert not seen and not hasattr(one[0].weight, "grad_batch")
    model.zero_grad()
    check(model, torch.randn(5, 3))


def test_copies_are_extended_and_independent(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    for twin in (copy.deepcopy(model), torch.load(buffer, weights_only=False)):
        with extensions(BatchGrad()):
            step(twin)
        assert_close(twin[0].weight.grad_batch.sum(0), twin[0].weight.grad)
    assert not hasattr(model[0].weight, "grad_batch")


def test_transforms_and_tracers_see_an_ordinary_model(model):
    x = torch.randn(5, 3)
    values = dict(model.named_parameters())
    grads = torch.func.grad(lambda v: torch.func.functional_call(model, v, (x,)).sum())(values)
    model(x).sum().backward()
    assert_close(grads["0.weight"], model[0].weight.grad)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_grad_stats_records_each_modules_output_gradient(reentrant):
    def forward(m, x):
        return m.body(x) if reentrant is None else checkpoint(m.body, x, use_reentrant=reentrant)

    body = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(2))
    x = torch.randn(5, 2, 3, requires_grad=True)
    first = body[0](x)
    last = body[2](second := first.relu())
    norms = [g.norm() for g in torch.autograd.grad(last.sin().sum(), [first, second, last])]
    model = extend(Net(forward, body=body))
    with tx.ExtraContext(model) as ctx, extensions(GradStats()):
        model(x).sin().sum().backward()
        found = ctx.get_metrics(by_module=True)
    expected = {f"body.{i}/grad_norm": norm for i, norm in enumerate(norms)}
    assert_close(found, {**expected, "body/grad_norm": norms[2], "grad_norm": norms[2]})
