"""Balance the experts of two unedited transformers models: Mixtral with losses, and DeepSeek-V3
with its selection bias.

pip install ".[transformers]"
python examples/fine_tune_moe.py
"""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import torchextractx as tx
from torchextractx.integrations.transformers import ExtraContextTrainer

ROUTERS = "*.mlp.gate"
EXPERTS = 8
SIZES: dict[str, Any] = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}


def counting_sequences(count: int) -> list[dict[str, Tensor]]:
    ids = (torch.randint(32, (count, 1)) + torch.arange(12)) % 32
    masks = torch.arange(12) < torch.randint(4, 13, (count, 1))
    return [
        {"input_ids": row * mask, "attention_mask": mask.long(), "labels": row.where(mask, -100)}
        for row, mask in zip(ids, masks, strict=True)
    ]


def real_tokens(router: nn.Module, output: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The logits of the tokens that are no padding, and how many of them each expert got."""
    logits, _, chosen = output
    keep = tx.get_context(router)["batch"]["attention_mask"].flatten().bool()
    return logits[keep].float(), chosen[keep].flatten().bincount(minlength=EXPERTS)


def record_load(router: nn.Module, args: object, output: tuple[Tensor, ...]) -> None:
    _, counts = real_tokens(router, output)
    tx.add_metric(router, "load", counts / counts.sum(), weight=counts.sum())


def train(model: nn.Module, **keywords: Any) -> None:
    with tx.tap(model, ROUTERS, record_load), tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=40,
            learning_rate=0.01,
            gradient_accumulation_steps=2,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        data = counting_sequences(640)
        trainer = ExtraContextTrainer(
            model, arguments, train_dataset=data, by_module=True, **keywords
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    print(f"{type(model).__name__}: the busiest expert's share, where {1 / EXPERTS} is even")
    for entry in trainer.state.log_history[:-1]:
        keys = [f"model.layers.{layer}.mlp.gate/load" for layer in range(2)]
        busiest = [max(entry[f"{key}/{expert}"] for expert in range(EXPERTS)) for key in keys]
        print(f"step {entry['step']}: loss {entry['loss']:.3f}", *(f"{x:.3f}" for x in busiest))


def with_losses() -> None:
    config = transformers.MixtralConfig(num_local_experts=EXPERTS, **SIZES)
    model = transformers.MixtralForCausalLM(config)
    step_counts: dict[nn.Module, Tensor] = {}  # over the optimizer step so far, on all ranks

    def record_losses(router: nn.Module, args: object, output: tuple[Tensor, ...]) -> None:
        logits, counts = real_tokens(router, output)
        if not tx.is_recomputing():
            if dist.is_initialized():
                dist.all_reduce(counts)
            step_counts[router] = step_counts.get(router, 0) + counts
        share = step_counts[router] / step_counts[router].sum()
        tx.add_loss(router, "balance", EXPERTS * (share * logits.softmax(-1).mean(0)).sum())
        tx.add_loss(router, "z", logits.logsumexp(-1).square().mean())

    with tx.tap(model, ROUTERS, record_losses):
        weights = {"balance": 0.1, "z": 0.001}
        train(model, loss_weights=weights, per_token=True, on_step=lambda _: step_counts.clear())


def with_biases() -> None:
    config = transformers.DeepseekV3Config(
        n_routed_experts=EXPERTS,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=0,
        moe_intermediate_size=32,
        q_lora_rank=16,
        kv_lora_rank=16,
        **SIZES,
    )
    model = transformers.DeepseekV3ForCausalLM(config)

    def update_biases(metrics: dict[str, Tensor]) -> None:
        for key, load in metrics.items():
            bias = model.get_buffer(key.removesuffix("/load") + ".e_score_correction_bias")
            bias += 0.01 * (load.mean() - load).sign()

    train(model, on_step=update_biases)


if __name__ == "__main__":
    torch.manual_seed(0)
    with_losses()
    with_biases()
