"""Distil distilgpt2's hidden states into a two-layer student, without editing either model.

Needs `pip install transformers`, and downloads distilbert/distilgpt2 (350 MB) on its first run.

    python examples/distillation.py [--steps 30]
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, GPT2Config, GPT2Model

import torchextractx as tx

TEACHER = "distilbert/distilgpt2"
LENGTH, BATCH, WIDTH = 32, 4, 128


def hidden_state(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    tokens = torch.tensor(tokenizer(topics["types"], verbose=False).input_ids)
    teacher = AutoModel.from_pretrained(TEACHER).eval()
    student = GPT2Model(GPT2Config(n_layer=2, n_embd=WIDTH, n_head=4, n_positions=LENGTH))
    widen = nn.Linear(WIDTH, teacher.config.n_embd)
    optimizer = torch.optim.AdamW([*student.parameters(), *widen.parameters()], lr=3e-3)

    # Each output stacks its blocks in call order: the student's two face the teacher's 2 and 5.
    tx.tap(teacher, ["h.2", "h.5"], outputs={"hidden": hidden_state})
    tx.tap(student, "h.?", outputs={"hidden": hidden_state})

    for step in range(1, steps + 1):
        batch = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        with tx.ExtraContext(teacher) as taught, tx.ExtraContext(student) as learnt:
            with torch.no_grad():
                teacher(batch)
            student(batch)
            target = taught.get_outputs()["hidden"]
            guess = widen(learnt.get_outputs()["hidden"])
        loss = 1 - F.cosine_similarity(guess, target, dim=-1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  cosine distance {loss.item():.3f}")


if __name__ == "__main__":
    main()
