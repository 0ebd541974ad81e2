"""A detached model runs on its own weights, whatever has been wired into the original."""

import copy
import functools
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx
from tests.models import needs_torchscript
from torchextractx.backward import CTX, BatchGrad, extend, extensions

X = torch.ones(2, 3)

pytestmark = pytest.mark.places_tensors


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def energy(module, args, output):
    return output.square().mean()


def closure(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x)


def default_argument(layer):
    layer.forward = lambda x, *, inner=layer.forward: inner(x)


def partial(layer):
    layer.forward = functools.partial(lambda module, x, f: f(module, x), layer, f=nn.Linear.forward)


def method(layer):
    layer.forward = types.MethodType(nn.Linear.forward, layer)


def weak_reference(layer):
    reference = weakref.ref(layer)
    layer.forward = lambda x: nn.Linear.forward(reference(), x)


def hook_over_a_weight(layer):
    bias = layer.bias
    layer.register_forward_hook(lambda module, args, output: output + bias)


def tapped(layer):
    tx.tap(layer, "", metrics={"energy": energy})


def accelerate_hook(layer):
    hooks = pytest.importorskip("accelerate.hooks")
    tapped(layer)
    hooks.add_hook_to_module(layer, hooks.ModelHook())


def accelerate_mixed_precision(layer):
    utils = pytest.importorskip("accelerate.utils")
    layer.forward = utils.convert_outputs_to_fp32(torch.enable_grad()(layer.forward))


@pytest.mark.parametrize(
    "wire",
    [
        *(closure, default_argument, partial, method, weak_reference, hook_over_a_weight),
        *(tapped, accelerate_hook, accelerate_mixed_precision),
    ],
)
def test_the_copy_runs_its_own_weights(wire):
    model = mlp()
    wire(model[0])
    expected = model(X)
    detached = tx.detach_tensors(model)
    assert_close(detached(X), expected)
    assert not detached(X).requires_grad and model(X).requires_grad


def test_each_records_in_its_own_context():
    model = mlp()
    tx.tap(model, "[01]", losses={"energy": energy})
    detached, hidden = tx.detach_tensors(model), nn.Linear.forward(model[0], X)
    with tx.ExtraContext(model) as first, tx.ExtraContext(detached) as second:
        detached(X)
        assert not first.losses
        total = second.total_loss()
    assert not total.requires_grad
    assert_close(total, hidden.square().mean() + hidden.tanh().square().mean())


def test_later_changes_to_one_leave_the_other_alone():
    model = mlp()
    handle = tx.tap(model, "0", metrics={"both": energy})
    detached = tx.detach_tensors(model)
    tx.tap(detached, "*", metrics={"copy": energy})
    handle.remove()
    detached.eval()[2].register_forward_hook(lambda module, args, output: 0 * output)
    assert all(module.training for module in model.modules())
    for one, names in ((model, set()), (detached, {"both", "copy"})):
        with tx.ExtraContext(one) as ctx:
            assert one(X).any() == (one is model)
            assert set(ctx.get_metrics()) == names


def test_a_hook_that_does_not_lead_to_the_model_is_shared():
    model, seen = mlp(), [torch.ones(1, requires_grad=True)]
    model.register_forward_hook(lambda module, args, output: seen.append(output))
    output = tx.detach_tensors(model)(X)
    assert seen[0].requires_grad and seen[1] is output


def test_an_extended_model():
    model = extend(mlp())
    twin = copy.deepcopy(model)
    try:
        assert not tx.detach_tensors(model)(X).requires_grad
        with extensions(BatchGrad()):
            model(X).sum().backward()
        twin(X[:1]).sum().backward()
        assert_close(model[0].weight.grad_batch[0], twin[0].weight.grad)
    finally:
        CTX.remove_hooks()


@pytest.mark.parametrize(
    "wrap", [lambda layer: functools.lru_cache(layer.forward), lambda layer: layer.bias.add]
)
def test_a_callable_that_cannot_be_rebuilt_is_refused(wrap):
    layer = nn.Linear(3, 3)
    layer.forward = wrap(layer)
    with pytest.raises(TypeError, match=r"cannot copy.*state_dict"):
        tx.detach_tensors(layer)


@needs_torchscript
def test_torchscript_is_refused():
    with pytest.raises(TypeError, match="TorchScript"):
        tx.detach_tensors({"model": torch.jit.trace(mlp(), X)})
