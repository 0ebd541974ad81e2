import importlib
import sys

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.integrations.oracle import Varied, check_entry, samples, varied_metrics
from tests.models import Script
from torchextractx.integrations._window import CONDENSE_EVERY, Pooling, Window
from torchextractx.integrations._wrap_method import wrap_method


def filled(model, batches):
    window = Window(Pooling(is_on=False))
    for x in batches:
        with tx.ExtraContext(model) as ctx:
            model(x)
            window.add_losses(ctx)
            window.add_metrics(ctx)
    return window


def test_a_long_window_stays_small_and_keeps_ops_and_weights():
    model, batches = Varied(), [samples(1 + step % 3, step) for step in range(200)]
    window = filled(model, batches)
    held = [parts for named in window.parts.values() for parts in named.values()]
    assert max(map(len, held)) <= CONDENSE_EVERY
    assert not any(part.value.requires_grad for parts in held for part in parts)
    aux = sum(model.terms(x)[1].item() for x in batches) / len(batches)
    check_entry(window.read(taken=()), {"loss/aux": aux, **varied_metrics(batches)})
    window.clear()
    assert window.read(taken=()) == {}


def test_a_loss_is_reduced_by_its_op_within_a_step_and_averaged_over_steps():
    def body(self, x):
        for value in x:
            tx.add_loss(self, "worst", value, "max")

    window = filled(Script(body), torch.tensor([[1.0, 3.0], [7.0, 5.0]]))
    assert window.read(taken=()) == {"loss/worst": 5}


def test_tensors_are_logged_by_element():
    model = Script(lambda self, x: tx.add_metric(self, "m", x, "max"))
    entry = filled(model, [torch.tensor([[True, False]])]).read(taken=())
    assert entry == {"m/0/0": 1, "m/0/1": 0}
    assert filled(model, [torch.ones(1)]).read(taken=()) == {"m": 1}


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("loss/aux", [1.0], "'loss/aux' would be logged as 'loss/aux'"),
        ("step", [1.0], "'step' would be logged"),
        ("m", [torch.tensor(1j)], "'m' is complex"),
        ("m", [torch.ones(2), torch.ones(3)], "'m' has a shape mismatch.*Recorded in '0'"),
    ],
)
def test_what_cannot_be_logged_is_refused(name, values, message):
    def body(self, x):
        tx.add_loss(self, "aux", torch.ones(()))
        tx.add_metric(self, name, x)

    with pytest.raises(ValueError, match=message):
        filled(nn.Sequential(Script(body)), values).read(taken=())


def test_a_wrapper_that_was_wrapped_since_calls_through_once_removed():
    owner = nn.Identity()
    first = wrap_method(owner, "forward", lambda original, x: original(x) + 1)
    with wrap_method(owner, "forward", lambda original, x: original(x) * 10):
        assert owner(1) == 20
        first.remove()
        assert owner(1) == 10
    assert owner(1) == 1


@pytest.mark.parametrize(
    ("extra", "packages"),
    [
        ("lightning", ["lightning.pytorch", "pytorch_lightning"]),
        ("transformers", ["transformers"]),
        ("transformers", ["accelerate"]),
    ],
)
def test_a_missing_framework_names_the_extra(monkeypatch, extra, packages):
    module = f"torchextractx.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    for package in packages:
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(module)
