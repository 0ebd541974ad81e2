"""Taps on the calls of torch functions inside a forward."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchextractx as tx
from tests.helpers.calls import Attention, Transformer, check_call_taps, function_modes
from tests.models import WIDTH, Script, batch, close, gradients, needs_torchscript, with_twin

needs_visible_checkpoints = pytest.mark.needs_torch(2, 8)
NON_REENTRANT = pytest.param(False, marks=needs_visible_checkpoints)


def seen(model, calls, x):
    with tx.tap(model, "", calls=calls, outputs="y", op="list"), tx.ExtraContext(model) as ctx:
        model(x)
        return ctx.get_outputs()["y"]


@pytest.mark.parametrize("around", [None, NON_REENTRANT, True])
def test_records_replaces_and_watches(around):
    check_call_taps(Transformer(around))


@pytest.mark.parametrize("inside", [NON_REENTRANT, True])
def test_a_checkpoint_inside_the_module(inside):
    check_call_taps(Transformer(inside=inside))


@needs_visible_checkpoints
@pytest.mark.parametrize(("around", "inside"), [(False, False), (False, True), (True, False)])
def test_checkpoints_around_and_inside(around, inside):
    check_call_taps(Transformer(around, inside))


@pytest.mark.needs_torch(2, 0, before=(2, 8))
def test_an_old_torch_refuses_a_non_reentrant_checkpoint_inside_the_module():
    model = Attention(reentrant=False)
    with pytest.raises(RuntimeError, match=r"'softmax'.*torch 2.8"):
        seen(model, "softmax", batch())


@pytest.mark.parametrize("calls", ["softmax", F.softmax, torch.softmax, torch.Tensor.softmax])
def test_a_name_covers_the_function_and_the_method(calls):
    model, x = Script(lambda _, x: (F.softmax(x, 0), torch.softmax(x, 1), x.softmax(0))), batch()
    close(seen(model, calls, x), list(model(x)))


def test_a_name_covers_the_operators():
    def body(_, x):
        y = torch.add(x, 1).add(1) + 1
        y += 1
        return (1 + y).add_(1)

    x = batch()
    close(seen(Script(body), "add", x), [x + n for n in range(1, 7)])


def test_a_list_of_calls_and_the_calls_of_children():
    model, x = Script(lambda self, x: self.inner(x).sin(), inner=nn.Linear(WIDTH, 2)), batch()
    close(seen(model, ["sin", F.linear], x), [model.inner(x), model(x)])


@pytest.mark.parametrize("call", [torch.relu_, lambda x: F.relu(x, inplace=True)])
def test_a_call_in_place_shows_its_argument_and_can_be_replaced(call):
    def body(self, x):
        hidden = self.inner(x)
        call(hidden)  # the result is not used
        return hidden

    model, twin = with_twin(Script(body, inner=nn.Linear(WIDTH, WIDTH)))
    x, given = batch(), {"given": lambda module, args, y: args[0].detach()}
    tx.tap(model, "", lambda module, args, y: 3 * y, calls="relu", outputs=given)
    with tx.ExtraContext(model) as ctx:
        model(x).square().sum().backward()
        close(ctx.get_outputs()["given"][0], twin.inner(x))
    (3 * twin.inner(x).relu()).square().sum().backward()
    close(gradients(model), gradients(twin))


def test_before_changes_the_arguments_of_the_call():
    def sharpen(module, args, kwargs):
        return (2 * args[0],), {**kwargs, "dim": 0}

    model, x = Script(lambda _, x: x.softmax(dim=1)), batch()
    tx.tap(model, "", before=sharpen, calls="softmax", with_kwargs=True)
    with tx.ExtraContext(model):
        close(model(x), (2 * x).softmax(0))


def test_no_tap_sees_the_calls_of_a_tap_or_of_the_package():
    def body(self, x):
        for _ in range(300):  # enough to be folded, by additions
            tx.add_metric(self, "size", x.detach().sum(), op="sum")
        tx.add_stats(self, "x", x)
        return self.inner(x) + 1

    model, x = Script(body, inner=Script(lambda _, x: x + 2)), batch()
    tx.tap(model, "inner", metrics={"on the module": lambda module, args, y: y.sum() + 5})
    tx.tap(model, "inner", calls="add", metrics={"on the call": lambda m, args, y: y.sum() + 5})
    close(seen(model, "add", x), [x + 2, x + 3])


def test_an_error_turns_the_mode_off():
    model, x, modes_before = Attention(), batch(), function_modes()
    with tx.tap(model, "", lambda *_: 1 / 0, calls="softmax"), tx.ExtraContext(model):
        with pytest.raises(ZeroDivisionError):
            model(x)
        assert function_modes() == modes_before


def test_a_pause_inside_the_module_is_kept():
    def body(self, x):
        with tx.get_context(self).paused():
            x = x.sin()
        return x.sin()

    x = batch()
    close(seen(Script(body), "sin", x), [x.sin().sin()])


def mean(module, args, output):
    return output.mean()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_comes_with_a_copy(duplicate):
    original = Attention()
    tx.tap(original, "", calls=F.softmax, metrics={"mean": mean})
    model = duplicate(original)
    with tx.ExtraContext(model) as ctx:
        model(batch(4))
        assert ctx.get_metrics()["mean"].item() == pytest.approx(1 / 4)


def test_its_loss_is_injected():
    model, twin = with_twin(Attention())
    x, peaked = batch(), {"peaked": lambda module, args, weights: weights.square().sum()}
    with tx.tap(model, "", calls="softmax", losses=peaked), tx.inject_losses(model):
        model(x).sum().backward()
    q, k, _ = twin.qkv(x).chunk(3, -1)
    (twin(x).sum() + (q @ k.mT / 4).softmax(-1).square().sum()).backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize(
    ("calls", "error", "message"),
    [
        ("sofmax", ValueError, "closest is 'softmax'"),
        ("F.softmax", ValueError, "closest is 'softmax'"),
        ([], ValueError, "empty list"),
        (nn.Softmax, TypeError, "Choose a module with `where`"),
        (mean, TypeError, "a function of torch"),
    ],
)
def test_a_call_that_torch_lacks_is_an_error(calls, error, message):
    model = Attention()
    with pytest.raises(error, match=message):
        tx.tap(model, "", calls=calls, outputs="y")
    assert tx.taps(model) == []


def test_a_call_that_never_comes_is_reported():
    with pytest.warns(UserWarning, match="never called 'sigmoid'") as caught:
        seen(Attention(), ["softmax", "sigmoid"], batch())
    assert len(caught) == 1


def test_a_call_that_only_some_of_the_modules_make_is_not_reported():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Attention())
    with tx.tap(model, ["0", "1"], calls="softmax", outputs="y"), tx.ExtraContext(model) as ctx:
        model(batch())
        assert list(ctx.get_outputs(by_module=True)) == ["1/y"]


def test_the_calls_that_multihead_attention_hides_are_reported():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0)
    with pytest.warns(UserWarning, match="cannot see the calls of 'linear' inside nn.Multihead"):
        assert len(seen(layer, "linear", batch())) == 2


@needs_torchscript
@pytest.mark.cpu_only
def test_the_calls_that_torchscript_hides_are_reported():
    model = Script(lambda self, x: self.inner(x).tanh(), inner=torch.jit.trace(nn.Tanh(), batch()))
    with pytest.warns(UserWarning, match="cannot see the calls of 'tanh' inside a TorchScript"):
        seen(model, "tanh", batch())


def test_a_change_that_a_custom_backward_would_miss_is_refused():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.exp()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].exp()

    model = Script(lambda _, x: Exp.apply(x))
    tx.tap(model, "", lambda module, args, y: 2 * y, calls="exp")
    with tx.ExtraContext(model), pytest.raises(RuntimeError, match="change the call of 'exp'"):
        model(batch(requires_grad=True))


@pytest.mark.parametrize(
    ("name", "args"), [("squeeze", ()), ("t", ()), ("swapaxes", (0, 1)), ("requires_grad", ())]
)
def test_a_call_that_changes_no_value_in_place_still_changes_its_tensor(name, args):
    def body(self, x):
        x = x.clone()
        getattr(x, f"{name}_")(*args)
        return x

    model, x = Script(body), torch.arange(3.0)[None]
    expected = model(x)
    with tx.tap(model, "", calls=f"{name}_", outputs="seen"), tx.ExtraContext(model) as ctx:
        found = model(x)
        assert torch.equal(ctx.get_outputs()["seen"][0], expected)
    assert torch.equal(found, expected) and found.requires_grad == expected.requires_grad
