"""Distil distilgpt2's hidden states into a two-layer student, without editing either model.

Needs `pip install transformers`, and downloads distilbert/distilgpt2 (350 MB) on its first run.

    python examples/distillation.py [--steps 30]
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer, GPT2Config, GPT2Model

import torchextractx as tx

TEACHER = "distilbert/distilgpt2"
LENGTH, BATCH, WIDTH = 32, 4, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    tokens = torch.tensor(tokenizer(topics["types"], verbose=False).input_ids)
    large = AutoModel.from_pretrained(TEACHER).eval().requires_grad_(False)
    small = GPT2Model(GPT2Config(n_layer=2, n_embd=WIDTH, n_head=4, n_positions=LENGTH))
    # The student's two blocks face the teacher's blocks 2 and 5.
    teacher, student = tx.extract(large, ["h.2", "h.5"]), tx.extract(small, "h.?")
    widen = nn.Linear(WIDTH, large.config.n_embd)
    optimizer = torch.optim.AdamW([*student.parameters(), *widen.parameters()], lr=3e-3)

    for step in range(1, steps + 1):
        batch = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)]
        target = torch.stack(list(teacher(batch).values()))
        guess = widen(torch.stack(list(student(batch).values())))
        loss = 1 - F.cosine_similarity(guess, target, dim=-1).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 or step % 10 == 0:
            print(f"step {step:3}  cosine distance {loss.item():.3f}")


if __name__ == "__main__":
    main()
