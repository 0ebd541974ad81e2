"""A tiny Mixtral with a z-loss on its routers, by a tap or by plain hooks."""

import pytest
import torch

import torchextractx as tx

transformers = pytest.importorskip("transformers")

from torchextractx.integrations.transformers import ExtraContextTrainerMixin  # noqa: E402

ROUTERS = "*.mlp.gate"
WEIGHT = 0.05
RATE = 0.1
SGD = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 2,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def mixtral():
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=1,
        router_aux_loss_coef=0.0,
    )
    return transformers.MixtralForCausalLM(config).train()


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<eos>", "<unk>", *[f"w{index}" for index in range(3, 32)]]
    inner = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def text(seed, words=3):
    return "".join(f" w{3 + (7 * seed + 5 * index) % 29}" for index in range(words))


def z_loss(module, args, output):
    return output[0].logsumexp(-1).square().mean()


def tap_routers(model):
    return tx.tap(model, ROUTERS, losses={"z": z_loss}, metrics={"size": z_loss})


def hook_routers(model):
    """Returns the list that gets the z-loss of each call with gradients on."""
    terms = []

    def hook(*call):
        if torch.is_grad_enabled():
            terms.append(z_loss(*call))

    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(hook)
    return terms


def with_mixin(base):
    return type(base.__name__, (ExtraContextTrainerMixin, base), {})


def trained(model):
    return [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
