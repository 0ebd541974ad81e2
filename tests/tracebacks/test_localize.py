import dataclasses
import gc
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.tracebacks import Model, Raising, failure, notes
from torchextractx._tracebacks.notes import localize


@pytest.mark.parametrize("block", [localize, tx.ExtraContext])
@pytest.mark.cpu_only("the message names the device")
def test_the_innermost_module_and_its_inputs(block):
    model = Model(nn.Linear(5, 4))
    error = failure(model, lambda: model(torch.ones(2, 4)), block)
    assert type(error) is RuntimeError
    assert notes(error) == [
        "Raised in module 'towers.text.3' (Linear) of Model, "
        "called with args[0]: (2, 4) torch.float32 on cpu."
    ]


def test_nested_blocks_add_one_note():
    model = Model(nn.Linear(5, 4))

    def run():
        with localize(model), tx.ExtraContext(model):
            model(torch.ones(2, 4))

    assert len(notes(failure(model, run))) == 1


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("make", [KeyError, FrozenError, lambda n: OSError(n, "gone")])
def test_exceptions_whose_arguments_are_data_keep_them(make):
    error = make(2)
    model, args = Model(Raising(error)), error.args
    for _ in range(2):
        assert failure(model, lambda: model(torch.ones(4))) is error
    assert error.args == args
    assert ["'towers.text.3' (Raising)" in note for note in notes(error)] == [True]


@pytest.mark.cpu_only("the message names the device")
def test_keyword_and_nested_inputs():
    model = Raising(ValueError("no"))
    error = failure(model, lambda: model({"ids": [torch.ones(3).long()]}, 7, mask=torch.ones(())))
    assert notes(error) == [
        "Raised in the root module (Raising), called with args[0]['ids'][0]: (3,) torch.int64 on "
        "cpu, mask: () torch.float32 on cpu."
    ]


def test_a_shared_module_is_named_by_the_way_it_was_reached():
    shared = nn.Linear(5, 4)
    model = nn.ModuleDict({"a": nn.Sequential(shared), "b": nn.Sequential(shared)})
    assert "module 'b.0' (" in notes(failure(model, lambda: model.b(torch.ones(1))))[0]
    assert "'a.0' or 'b.0'" in notes(failure(model, lambda: shared(torch.ones(1))))[0]


def test_methods_other_than_forward():
    model = nn.Sequential(Raising(ValueError("no")))
    assert notes(failure(model, model[0].generate)) == [
        "Raised in module '0' (Raising) of Sequential."
    ]


def test_a_missing_attribute_is_the_callers_mistake():
    class Asking(nn.Sequential):
        def forward(self):
            return self[0].missing

    model = nn.Sequential(Asking(nn.ReLU()))
    assert "'0' (Asking)" in notes(failure(model, model[0]))[0]


def test_failures_outside_the_model_get_no_note():
    assert not notes(failure(nn.ReLU(), lambda: nn.Linear(2, 2)(torch.ones(3))))


def test_a_failure_during_recomputation():
    class Once(nn.Module):
        used = False

        def forward(self, x):
            assert not self.used
            self.used = True
            return x.sin()

    model = Model(Once())
    loss = checkpoint(model, torch.ones(4), use_reentrant=False).sum()
    assert "'towers.text.3' (Once)" in notes(failure(model, loss.backward))[0]


def test_an_input_that_cannot_be_described_does_not_hide_the_error():
    class Hostile(dict):
        def items(self):
            raise OSError

    model = Raising(ValueError("mine"))
    error = failure(model, lambda: model(Hostile()))
    assert error is model.error and notes(error) == ["Raised in the root module (Raising)."]


def test_nothing_runs_until_something_fails():
    def python_calls():
        calls = []
        gc.collect()  # else other tests' garbage may run its finalizers in between
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            model(x)
        finally:
            sys.setprofile(None)
        return calls

    model, x = Model(nn.ReLU()), torch.ones(4)
    plain = python_calls()
    with localize(model):
        assert python_calls() == plain


def test_not_a_module():
    with pytest.raises(TypeError, match=r"localize needs an nn\.Module"):
        localize(nn.Linear)
