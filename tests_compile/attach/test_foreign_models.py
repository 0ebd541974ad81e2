"""Taps on models from transformers."""

import pytest
import torch

import torchextractx as tx
from tests.models import close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)

transformers = pytest.importorskip("transformers")


@pytest.mark.network
def test_hidden_states_and_generation_of_distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    untouched = model.generate(tokens, **options)
    where = ["transformer.drop", "transformer.h.[0-4]", "transformer.ln_f"]
    with tx.tap(model, where, outputs={"hidden": lambda module, args, output: output}):
        with tx.ExtraContext(model) as ctx, torch.no_grad():
            own = model(tokens, output_hidden_states=True).hidden_states
            close(ctx.get_outputs()["hidden"], torch.stack(own), rtol=0, atol=0)
        close(model.generate(tokens, **options), untouched)
    last = tx.tap(model, "transformer.ln_f", outputs={"h": lambda m, args, output: output[:, -1]})
    with last, tx.ExtraContext(model) as ctx:
        close(model.generate(tokens, **options), untouched)
        assert ctx.get_outputs()["h"].shape == (3, 1, 768)


def z_loss(logits):
    return logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled"])
def test_a_z_loss_on_mixtrals_routers(compiler, mode):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation="batched_mm")
    model, twin = with_twin(transformers.MixtralForCausalLM(config))
    tokens = torch.randint(32, (2, 8))
    output = twin(tokens, output_router_logits=True, use_cache=False)
    (output.logits.mean() + sum(map(z_loss, output.router_logits))).backward()

    tx.tap(model, "*.mlp.gate", losses={"z": lambda module, args, output: z_loss(output[0])})
    if mode == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with tx.ExtraContext(model) as ctx:
        logits = (compiler(model) if mode == "compiled" else model)(tokens, use_cache=False).logits
        total = logits.mean() + ctx.total_loss()
    total.backward()
    close(gradients(model), gradients(twin))
