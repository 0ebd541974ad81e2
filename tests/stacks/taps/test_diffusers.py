"""Taps on diffusers' blocks, and beside its own hooks."""

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.attach import check_against_hooks, check_container, energy, foreign_model
from tests.models import with_twin

pytest.importorskip("diffusers")
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.modeling_outputs import Transformer2DModelOutput


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize("paths", [["0"], ["0.ff"], ["0", "0.attn1"]])
def test_a_block_that_is_allowed_in_the_graph(paths):
    model, twin = with_twin(nn.Sequential(BasicTransformerBlock(8, 2, 4)))
    x, call = torch.randn(2, 3, 8), compiled(model)
    tx.tap(model, paths, losses={"e": energy})
    check_against_hooks(model, twin, paths, lambda net: (call if net is model else net)(x))


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return 2 * output


@pytest.mark.parametrize("tap_first", [True, False])
def test_its_hooks(tap_first):
    model, twin = with_twin(foreign_model())
    handle = tx.tap(model, "0", losses={"e": energy}) if tap_first else None
    registries = [HookRegistry.check_if_exists_or_initialize(net[0]) for net in (model, twin)]
    for registry in registries:
        registry.register_hook(Doubling(), "doubling")
    with handle or tx.tap(model, "0", losses={"e": energy}):
        check_against_hooks(model, twin, ["0"])
        for registry in registries:
            registry.remove_hook("doubling")
        check_against_hooks(model, twin, ["0"])


@pytest.mark.parametrize("prepare", [lambda model: model, compiled], ids=["eager", "compiled"])
def test_its_outputs(prepare):
    check_container(Transformer2DModelOutput, lambda out: (out.sample, out["sample"]), prepare)
