"""Train a tiny Llama with a sparsity penalty on its MLP activations, without editing the model.

pip install ".[transformers]"
python examples/transformers_trainer.py
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

import torchextractx as tx
from torchextractx.integrations.transformers import ExtraContextTrainer

VOCABULARY = 32


def counting_sequences(count: int) -> list[dict[str, torch.Tensor]]:
    tokens = (torch.randint(VOCABULARY, (count, 1)) + torch.arange(12)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in tokens]


def warm_up(step: int) -> dict[str, float]:
    return {"activity": 0.5 * min(1.0, step / 10)}


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = LlamaForCausalLM(config)
    tap = tx.tap(
        model,
        "*.mlp.down_proj",
        losses={"activity": lambda module, args, output: args[0].abs().mean()},
        metrics={"active": lambda module, args, output: (args[0].abs() > 0.01).float().mean()},
    )
    with tap, tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=20,
            learning_rate=0.01,
            gradient_accumulation_steps=2,
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = ExtraContextTrainer(
            model,
            arguments,
            train_dataset=counting_sequences(320),
            eval_dataset=counting_sequences(32),
            loss_weights=warm_up,
        )
        trainer.train()  # prints each log entry


if __name__ == "__main__":
    main()
