"""`extract`, against plain hooks."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.attach import (
    Block,
    check_features,
    checkpointed_model,
    foreign_model,
    hooked,
    state_of,
)
from tests.helpers.threads import run_threads
from tests.models import Script, Stack, batch, close, gradients, with_twin

PATHS = ["0", "1.inner"]


@pytest.mark.parametrize("reentrant", [None, False])
def test_features_and_gradients(reentrant):
    model, twin = checkpointed_model(reentrant, 3)
    before = state_of(model)
    expected = check_features(tx.extract(model, PATHS), twin, PATHS)
    close(gradients(model), expected)
    assert state_of(model) == before


def test_the_forward_stops_even_through_the_models_own_handler():
    def body(self, x):
        try:
            return self.second(self.first(x))
        except Exception:
            return self.second(x)

    model = Script(body, first=Block(), second=Block())
    seen = hooked(model, ["second"])
    assert list(tx.extract(model, "first")(batch())) == ["first"]
    assert seen == []


@pytest.mark.needs_torch(2, 1)
def test_a_hook_that_must_always_be_called_is():
    model, called = foreign_model(), []
    model[0].register_forward_hook(lambda module, *rest: called.append(module), always_call=True)
    tx.extract(model, "0.inner")(batch())
    assert called == [model[0]]


def test_the_first_call_counts_and_later_changes_in_place_do_not():
    model = Script(lambda self, x: self.b(self.a(self.a(x).relu_())), a=Block(), b=Block())
    x = batch()
    close(tx.extract(model, ["a", "b"])(x), {"a": model.a(x), "b": model(x)})


def test_it_takes_the_models_arguments():
    model, x = Block(), batch()
    extractor = tx.extract(model, "")
    assert list(inspect.signature(extractor.forward).parameters) == ["x", "gain"]
    close(extractor(x=x, gain=2.0), {"": model(x, gain=2.0)})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_extractor(reentrant):
    model, twin = with_twin(foreign_model(3))
    before, extractor = state_of(model), tx.extract(model, PATHS)

    def call(x):
        features = checkpoint(lambda x: (*extractor(x).values(),), x, use_reentrant=reentrant)
        return dict(zip(PATHS, features, strict=True))

    expected = check_features(call, twin, PATHS)
    close(gradients(model), expected)
    assert state_of(model) == before


def test_a_feature_from_a_reentrant_checkpoint_refuses_backward():
    (model, twin), x = checkpointed_model(True), batch(requires_grad=True)
    feature = tx.extract(model, "1.inner")(x)["1.inner"]
    close(feature, twin[1].inner(twin[0](x)))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        feature.sum().backward()


def test_an_open_context_gets_what_ran_and_its_taps_apply():
    model, x = Stack(3), batch()
    y, aux, _ = model.layers[0].terms(x)
    with tx.tap(model, "layers.0", lambda m, a, out: 2 * out), tx.ExtraContext(model) as ctx:
        close(tx.extract(model, "layers.0")(x), {"layers.0": 2 * y})
        close(ctx.get_losses(), {"aux": aux})


def test_an_injection_on_the_chosen_module_trains():
    (model, twin), x = with_twin(Stack()), batch()
    tx.inject_losses(model.layers[0])
    with tx.ExtraContext(model):
        tx.extract(model, "layers.0")(x)["layers.0"].sum().backward()
    y, aux, _ = twin.layers[0].terms(x)
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))


def test_an_injection_that_is_cut_short_says_so():
    model = Stack()
    tx.inject_losses(model)
    extractor = tx.extract(model, "layers.0")
    with tx.ExtraContext(model):
        with torch.no_grad():
            extractor(batch())
        with pytest.warns(UserWarning, match="The injected losses 'aux' got no gradient"):
            extractor(batch())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(duplicate):
    model = foreign_model()
    copied = duplicate(tx.extract(model, PATHS))
    expected = check_features(copied, model, PATHS)
    close(gradients(copied), expected)
    assert gradients(model) == [None] * 4


def test_it_follows_a_swap_and_a_replaced_forward():
    model, x = foreign_model(), batch()
    extractor = tx.extract(model, PATHS)
    model[0].forward, model[1].inner = torch.sin, nn.Tanh()
    close(extractor(x), {"0": x.sin(), "1.inner": x.sin().tanh()})
    assert model[0].forward is torch.sin


def test_threads_get_their_own_features_and_do_not_stop_a_plain_forward():
    model, results = foreign_model(3), []
    before = state_of(model)

    def worker(call, expected):
        x = batch()
        return lambda: results.extend((call(x), expected(x)) for _ in range(30))

    first = worker(tx.extract(model, "0"), lambda x: {"0": model[0](x)})
    both = worker(tx.extract(model, ["0", "1"]), lambda x: {"0": model[0](x), "1": model[:2](x)})
    twin = copy.deepcopy(model)
    run_threads(first, both, first, worker(model, twin))
    assert len(results) == 120 and state_of(model) == before
    close(*zip(*results, strict=True))


def test_errors_leave_the_model_as_it_was():
    model = Script(lambda self, x: self.used(x), used=Block(), unused=Block())
    before = state_of(model)
    with pytest.raises(RuntimeError, match=r"\['unused'\], which never ran"):
        tx.extract(model, ["used", "unused"])(batch())
    with pytest.raises(RuntimeError, match="shapes"):
        tx.extract(model, "used")(torch.ones(2, 2))
    with pytest.raises(ValueError, match="extract found no module"):
        tx.extract(model, "usd")
    with pytest.raises(ValueError, match="Extract from the plain model"):
        tx.extract(nn.DataParallel(model), "used")
    assert state_of(model) == before
