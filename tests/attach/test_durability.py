"""Taps and injections while the model is wrapped, copied and changed."""

import contextlib
import copy
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import torchextractx as tx
from tests.helpers.attach import (
    Block,
    check_against_hooks,
    check_injected_step,
    energy,
    foreign_model,
    hooked,
    is_untouched,
    state_of,
    tapped_and_hooked,
)
from tests.models import Script, Stack, batch, close, gradients, with_twin

PATHS = ["0.inner", "1.inner"]


def wrap(module):
    inner = module.forward
    module.forward = lambda *args: 2 * inner(*args)


def rebind(module):
    function = getattr(module.forward, "__func__", None) or type(module).forward
    module.forward = types.MethodType(lambda self, *args: 2 * function(self, *args), module)


def overwrite(module):
    module.forward = lambda *args: 2 * type(module).forward(module, *args)


def reset(module):
    module.forward = types.MethodType(type(module).forward, module)


def delete(module):
    vars(module).pop("forward", None)


each_change = pytest.mark.parametrize("change", [wrap, rebind, overwrite, reset, delete])


@each_change
@pytest.mark.parametrize("tap_first", [True, False])
def test_a_tap_sees_what_the_new_forward_returns(change, tap_first):
    model, twin = with_twin(foreign_model())
    handle = tx.tap(model, PATHS, losses={"e": energy}) if tap_first else None
    change(model[0].inner)
    change(twin[0].inner)
    for _ in range(2):
        with handle or tx.tap(model, PATHS, losses={"e": energy}):
            check_against_hooks(model, twin, PATHS)
        handle, x = None, batch()
        with tx.ExtraContext(model) as ctx:
            close(model(x), twin(x))
            assert ctx.losses == {}


@each_change
def test_a_change_inside_the_block(change):
    model, twin, _ = tapped_and_hooked(Block(), "")
    x = batch()
    with tx.ExtraContext(model) as ctx:
        change(model)
        change(twin)
        model(x)
        close(ctx.losses["e"], [twin(x).square().mean()])
        ctx.total_loss()
    check_against_hooks(model, twin, [""])


@pytest.mark.parametrize("change", [lambda module: None, wrap, overwrite])
def test_a_direct_call_of_forward(change):
    model, x = Block(), batch()
    tx.tap(model, "", outputs="h")
    change(model)
    own = model.forward
    with tx.ExtraContext(model) as ctx:
        y = model.forward(x)
        close(ctx.get_outputs()["h"], y[None])
    assert model.forward is own


@each_change
def test_an_injection_under_a_context_survives(change):
    model, twin = with_twin(Stack())
    tx.inject_losses(model, {"aux": 0.5})
    change(model)
    factor = 1.0 if change in (reset, delete) else 0.5
    check_injected_step(model, twin, lambda x: factor * model(x))


@pytest.mark.parametrize("change", [wrap, rebind])
def test_a_wrapped_injection_still_injects_the_taps_on_its_module(change):
    (model, twin), x = with_twin(Block()), batch()
    tx.tap(model, "", losses={"e": energy})
    tx.inject_losses(model)
    change(model)
    model(x).sum().backward()
    (2 * twin(x).sum() + twin(x).square().mean()).backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("change", [overwrite, reset, delete])
def test_an_overwritten_injection_says_so_and_comes_back(change):
    (model, twin), x = with_twin(Stack()), batch()
    handle = tx.inject_losses(model, scale=1)
    change(model)
    tx.configure_null_context_behavior("silent")
    with pytest.raises(RuntimeError, match="replaced the forward of the Stack"):
        model(x)
    (0 * model(x).sum()).backward()
    twin.terms(x)[1].backward()
    close(gradients(model), gradients(twin))
    handle.remove()
    assert not model._forward_hooks


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x.sin()


SWAPS = {
    "wrapper": Adapter,
    "copy": copy.deepcopy,
    "wrapped copy": lambda module: Adapter(copy.deepcopy(module)),
    "fresh": lambda module: nn.Tanh(),
}


@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
@pytest.mark.parametrize("runs", [True, False])
def test_a_tap_stays_on_its_path_and_its_handle_follows(swap, runs):
    model, twin, handle = tapped_and_hooked(foreign_model(), "0.inner")
    for net in (model, twin):
        net[0].inner = swap(net[0].inner)
    if runs:
        check_against_hooks(model, twin, ["0.inner"])
    handle.remove()
    assert is_untouched(model)


@pytest.mark.parametrize(
    ("swap", "path"), [("wrapper", "0.base"), ("copy", "0"), ("wrapped copy", "0.base")]
)
def test_a_swap_above_the_tap(swap, path):
    model, twin, handle = tapped_and_hooked(foreign_model(), "0.inner")
    for net in (model, twin):
        net[0] = SWAPS[swap](net[0])
    check_against_hooks(model, twin, [f"{path}.inner"])
    handle.remove()
    assert is_untouched(model)


def test_wrapping_and_unwrapping():
    model, twin, _ = tapped_and_hooked(foreign_model(), PATHS)
    for swap in (Adapter, lambda adapter: adapter.base):
        for net in (model, twin):
            net[0].inner = swap(net[0].inner)
        check_against_hooks(model, twin, PATHS)


def test_a_tapped_module_that_leaves_the_model_is_named_once():
    model, _, handle = tapped_and_hooked(foreign_model(), "1.inner")
    model[1] = nn.Identity()
    with pytest.warns(UserWarning, match="'1.inner'.* is no longer in the model") as caught:
        for _ in range(2):
            with tx.ExtraContext(model):
                model(batch())
        handle.remove()
    assert len(caught) == 1


def test_a_tapped_layer_that_moves_keeps_its_tap():
    model, twin, _ = tapped_and_hooked(foreign_model(3), "1")
    del model[0], twin[0]
    with pytest.warns(UserWarning, match="moved from '1' to '0'"):
        check_against_hooks(model, twin, ["0"])


def as_float(tensor):
    return tensor.dequantize() if tensor.is_quantized else tensor


def test_parametrize():
    model, twin, _ = tapped_and_hooked(foreign_model(), PATHS)
    for net in (model, twin):
        parametrize.register_parametrization(net[0].inner, "weight", nn.Tanh())
    check_against_hooks(model, twin, PATHS)
    for net in (model, twin):
        parametrize.remove_parametrizations(net[0].inner, "weight")
    check_against_hooks(model, twin, PATHS)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("inplace", [True, False])
@pytest.mark.cpu_only("quantized kernels")
def test_quantization(inplace):
    quantization = pytest.importorskip("torch.ao.quantization")
    if not hasattr(quantization, "prepare_qat"):
        pytest.skip("gone from torch")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 6), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    twin, x, seen = copy.deepcopy(model), batch(), []
    handle = tx.tap(model, "1", outputs={"h": lambda module, args, output: as_float(output)})
    for step in (quantization.prepare_qat, quantization.convert):
        model, twin = (step(net, inplace=inplace) for net in (model, twin))
        # Fake quantization is a forward hook, and a tap comes before all of those.
        with twin[1].register_forward_hook(lambda m, a, y: seen.append(as_float(y)), prepend=True):
            y = twin(x)
        with tx.ExtraContext(model) as ctx:
            close((model(x), ctx.get_outputs()["h"]), (y, seen[-1][None]))
    handle.remove()
    assert not inplace or "forward" not in vars(model[1])


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_an_injection_comes_back_with_its_taps_after_quantization_has_swapped_the_module():
    quantization = pytest.importorskip("torch.ao.quantization")
    if not hasattr(quantization, "prepare_qat"):
        pytest.skip("gone from torch")
    (model, twin), x = with_twin(nn.Sequential(nn.Linear(6, 6))), batch()
    tx.tap(model, "0", losses={"e": energy})
    tx.inject_losses(model[0])
    for net in (model, twin):
        net.qconfig = quantization.QConfig(nn.Identity, quantization.default_weight_fake_quant)
        quantization.prepare_qat(net, inplace=True)
    tx.configure_null_context_behavior("silent")
    with pytest.raises(RuntimeError, match="The injection is back"):
        model(x)
    model(x).sum().backward()
    y = twin(x)
    (y.sum() + y.square().mean()).backward()
    close(gradients(model), gradients(twin))


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled, copy.copy])
@pytest.mark.parametrize("inside", [True, False])
def test_copies_have_the_tap_and_the_injection(duplicate, inside):
    (model, twin), x = with_twin(foreign_model()), batch()
    tx.tap(model, ["", "0.inner"], losses={"e": energy})
    tx.inject_losses(model)
    with tx.ExtraContext(model) if inside else contextlib.nullcontext():
        copied = duplicate(model)
    copied(x).sum().backward()
    seen = hooked(twin, ["", "0.inner"])
    (twin(x).sum() + sum(h.square().mean() for h in seen)).backward()
    close(gradients(copied), gradients(twin))


@pytest.mark.parametrize("with_context", [True, False])
def test_a_shallow_copy_runs_with_its_own_attributes(with_context):
    model, x = Script(lambda self, x: x.sin()), batch()
    tx.tap(model, "", outputs="h")
    copied = copy.copy(model)
    copied.body = lambda self, x: x.cos()
    with tx.ExtraContext(copied) if with_context else contextlib.nullcontext():
        close([copied(x), copied(x), model(x)], [x.cos(), x.cos(), x.sin()])


def test_a_data_parallel_replica_runs_its_own_weights():
    model, x = Block(), batch()
    before = state_of(model)
    with tx.tap(model, "inner", metrics={"e": energy}), tx.ExtraContext(model) as ctx:
        # What `torch.nn.parallel.replicate` does, which needs a GPU.
        replica, inner = (module._replicate_for_data_parallel() for module in model.modules())
        replica.inner, inner.weight, inner.bias = inner, torch.eye(6), torch.zeros(6)
        close(replica(x), x + x.tanh())
        close(ctx.get_metrics(by_module=True), {"inner/e": x.square().mean()})
    assert state_of(model) == before
