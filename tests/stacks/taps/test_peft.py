"""Taps and injections before and after PEFT changes the model."""

import contextlib

import pytest
import torch

import torchextractx as tx
from tests.helpers.attach import check_against_hooks, energy, foreign_model, hooked, is_untouched
from tests.models import batch, close, gradients, with_twin

peft = pytest.importorskip("peft")

PATHS = ["0.inner", "1.inner"]
WRAPPED = [f"base_model.model.{path}" for path in PATHS]


def lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["0.inner"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("saved", [None, ["1.inner"]])
@pytest.mark.parametrize("tap_first", [True, False])
def test_a_tap_from_adding_an_adapter_to_merging_it(tap_first, saved):
    model, twin = with_twin(foreign_model())
    handle = tx.tap(model, PATHS, losses={"e": energy}) if tap_first else None
    model, twin = (lora(net, modules_to_save=saved) for net in (model, twin))
    handle = handle or tx.tap(model, WRAPPED, losses={"e": energy})
    check_against_hooks(model, twin, WRAPPED)
    with model.disable_adapter(), twin.disable_adapter():
        check_against_hooks(model, twin, WRAPPED)
    model, twin = model.merge_and_unload(), twin.merge_and_unload()
    check_against_hooks(model, twin, PATHS)
    handle.remove()
    assert is_untouched(model)


def test_a_tap_under_a_module_to_save():
    model, twin = with_twin(foreign_model())
    with tx.tap(model, "1.inner", losses={"e": energy}):
        model, twin = (lora(net, modules_to_save=["1"]) for net in (model, twin))
        check_against_hooks(model, twin, ["base_model.model.1.modules_to_save.default.inner"])
        model, twin = model.merge_and_unload(), twin.merge_and_unload()
        check_against_hooks(model, twin, ["1.inner"])
    assert is_untouched(model)


@pytest.mark.parametrize("where", ["", "0"])
@pytest.mark.parametrize("first", [True, False])
def test_an_injection_trains_the_adapter(where, first):
    (model, twin), x = with_twin(foreign_model()), batch()
    target = model.get_submodule(where)
    wrapped = None if first else lora(model)
    tx.tap(model, "0.inner", losses={"e": energy})
    tx.inject_losses(target, {"e": 2.0})
    wrapped, twin = wrapped or lora(model), lora(twin)
    seen = hooked(twin, WRAPPED[:1])
    for merged in (False, True):
        if merged:
            wrapped, twin = (net.merge_and_unload().requires_grad_() for net in (wrapped, twin))
            seen = hooked(twin, PATHS[:1])
        wrapped(x).sum().backward()
        (twin(x).sum() + 2 * seen[-1].square().mean()).backward()
        close(gradients(wrapped), gradients(twin))


@pytest.mark.needs_torch(2, 11)
def test_an_adapter_that_is_added_after_compiling():
    (model, twin), x = with_twin(foreign_model()), batch()
    tx.tap(model, "0.inner", outputs="h")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change in (contextlib.nullcontext, lora):
        change(model)
        change(twin)
        with tx.ExtraContext(model) as ctx:
            compiled(x)
            close(ctx.get_outputs()["h"][0], twin[0].inner(x))
