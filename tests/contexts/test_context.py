import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.helpers.attribution import ATTRIBUTIONS, only_looks
from tests.helpers.threads import run_threads
from tests.models import Layer, Script, Stack, batch, plain


@pytest.mark.parametrize("key", ["h", "a.b", "__class__", "", 3, ("a", 1), 0.5, Layer])
def test_shared_objects(key):
    with tx.ExtraContext(nn.Identity()) as ctx:
        assert (ctx.get(key), ctx.get(key, 1), ctx.pop(key, 2), key in ctx) == (None, 1, 2, False)
        for missing in (ctx.pop, ctx.__getitem__):
            with pytest.raises(KeyError):
                missing(key)
        ctx[key] = None
        assert ctx.has(key) and not ctx.has(repr(key))
        ctx.put(key, 5)
        assert (ctx[key], ctx.pop(key), ctx.has(key)) == (5, 5, False)


def test_hooks_log_and_clear():
    with tx.ExtraContext(nn.Identity(), logger=lambda *args, **kwargs: (args, kwargs)) as ctx:
        ctx.add_hook("h", pytest.fail)
        ctx.add_hook(prefix="h", hook=print)
        with pytest.raises(TypeError, match="callable"):
            ctx.add_hook("h", 3)
        assert ctx.hooks == {"h": [pytest.fail, print]}
        assert ctx.log(1, a=2) == ((1,), {"a": 2})
        ctx.logger = None
        with pytest.warns(UserWarning, match="No logger is set"):
            assert ctx.log(1) is None
        ctx.add_metric(prefix="m", metric=1, op="sum")
        ctx.put("k", 1)
        ctx.clear()
        ctx.add_metric("m", 2, "max")
        assert (ctx.hooks, "k" in ctx, plain(ctx.get_metrics())) == ({}, False, {"m": 2})


def test_unread_losses_warn_once_at_the_users_line():
    model = Stack()
    with pytest.warns(UserWarning, match="'aux' were recorded but never read") as caught:  # noqa: SIM117
        with tx.ExtraContext(model) as ctx:
            model(batch())
            ctx.summary()
            ctx.get_metrics()
    assert [warning.filename for warning in caught] == [__file__]
    with tx.ExtraContext(model), torch.no_grad():
        model(batch())


@pytest.mark.parametrize(("body", "keys"), ATTRIBUTIONS)
def test_a_term_goes_to_its_own_module_or_to_the_running_one(body, keys):
    model = nn.Sequential(Script(body, child=Script(only_looks)))
    with tx.ExtraContext(model) as ctx:
        model(batch())
        model[0].child(batch())
        ctx.add_metric("step", 1)
        assert list(ctx.get_metrics(by_module=True)) == [*keys, "step"]


@pytest.mark.parametrize("method", ["add_loss", "add_metric", "add_output", "get_losses"])
def test_a_subclass_cannot_override_what_would_be_bypassed(method):
    with pytest.raises(TypeError, match=f"Doubling overrides {method}"):
        type("Doubling", (tx.ExtraContext,), {method: lambda self: None})


def test_threads_lose_and_misattribute_nothing():
    model = Stack(4)

    def work(index):
        for _ in range(1500):
            tx.get_context(model.layers[index]).add_metric("n", tensor(index + 1), "sum")

    with tx.ExtraContext(model) as ctx:
        run_threads(*[lambda index=index: work(index) for index in range(4)], ctx.get_metrics)
        expected = {f"layers.{index}/n": 1500 * (index + 1) for index in range(4)}
        assert plain(ctx.get_metrics(by_module=True)) == expected


def test_a_second_threads_context_is_refused():
    model, errors = Stack(), []

    def open_another():
        with pytest.raises(ValueError) as caught:
            tx.ExtraContext(model).__enter__()
        errors.append(str(caught.value))

    with tx.ExtraContext(model) as ctx:
        run_threads(open_another)
        assert tx.get_context(model) is ctx
    assert "opened by the thread 'MainThread'" in errors[0]


def test_the_steps_own_term_is_not_given_to_a_layer_that_it_asks():
    def step(model, layer):
        with tx.ExtraContext(model) as ctx:
            theirs = tx.get_context(layer)
            theirs.add_metric("layer", 1.0)
            ctx.add_metric("step", 2.0)
            return list(ctx.get_metrics(by_module=True))

    model = nn.Sequential(nn.ReLU())
    assert step(model, model[0]) == ["0/layer", "step"]
