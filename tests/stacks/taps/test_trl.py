"""TRL replaces a model's forward with one that never calls the language-model head."""

import pytest
import torch

import torchextractx as tx
from tests.helpers.attach import energy, hooked
from tests.models import close, gradients, with_twin

transformers = pytest.importorskip("transformers")
utils = pytest.importorskip("trl.trainer.utils")
if not hasattr(utils, "add_fused_lm_head"):
    pytest.skip("this release has no fused head", allow_module_level=True)

TOKENS = torch.arange(8).reshape(2, 4)


def llama():
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


def fused_loss(model):
    return model(TOKENS, labels=TOKENS, fused_lm_head=True).loss


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_tap_and_an_injection_on_the_model(ours_first):
    model, twin = with_twin(llama())

    def ours(model):
        tx.tap(model, "model.norm", losses={"e": energy})
        tx.tap(model, "", metrics={"loss": lambda module, args, output: output.loss})
        tx.inject_losses(model)

    for step in (ours, utils.add_fused_lm_head)[:: 1 if ours_first else -1]:
        step(model)
    utils.add_fused_lm_head(twin)
    seen, loss = hooked(twin, ["model.norm"]), fused_loss(twin)
    (loss + seen[0].square().mean()).backward()
    with tx.ExtraContext(model) as ctx:
        fused_loss(model).backward()
        close(ctx.get_metrics(), {"loss": loss})
    close(gradients(model), gradients(twin))


def test_a_tap_on_the_head_is_reported():
    model = llama()
    handle = tx.tap(model, "lm_head", outputs="logits")
    utils.add_fused_lm_head(model)
    with tx.ExtraContext(model):
        fused_loss(model)
    with pytest.warns(UserWarning, match="'lm_head' never ran"):
        handle.remove()
