"""Find the layer in which a compiled transformer diverges, and repair it.

The model trains on Python's own documentation while the learning rate rises. Its attention scores
grow without bound, until the loss goes up. The monitor shows that long before the loss does. A
second run normalizes the queries and the keys, and stays stable at the same learning rate.

The first MLP's output grows too, in both runs. That does no harm, since a norm comes next.

    python examples/diverging_run.py [--steps 800] [--plot layers.png] [--eager]
"""

import argparse
import statistics
import time
from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchextractx as tx

BYTES, CONTEXT, BATCH = 256, 32, 16
WIDTH, HEADS, DEPTH = 64, 2, 2
PEAK_RATE, PLOTTED_EVERY, PRINTED_EVERY = 0.2, 10, 50


class Scores(nn.Module):
    def __init__(self, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        if self.normalize:  # the repair
            query, key = F.rms_norm(query, query.shape[-1:]), F.rms_norm(key, key.shape[-1:])
        scores: Tensor = query @ key.mT / query.shape[-1] ** 0.5
        return scores


class Block(nn.Module):
    def __init__(self, normalize: bool) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.scores = Scores(normalize)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool, device=x.device).triu(1)
        weights = self.scores(query, key).masked_fill(future, -torch.inf).softmax(-1)
        x = x + self.project((weights @ value).transpose(1, 2).flatten(-2))
        output: Tensor = x + self.mlp(x)
        return output


class LanguageModel(nn.Module):
    def __init__(self, normalize: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*[Block(normalize) for _ in range(DEPTH)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.embedding(tokens) + self.position))
        return logits


def train(normalize: bool, steps: int, compiled: bool) -> dict[int, Any]:
    """Return the statistics of every tenth step."""
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    model = LanguageModel(normalize)
    tx.monitor(model, ["*.qkv", "*.scores", "*.project", "*.mlp"])
    for block in model.blocks if compiled else ():
        block.compile(fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    history, losses, start = {}, [], time.monotonic()
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = PEAK_RATE * step / steps
        windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        with tx.ExtraContext(model) as ctx:
            loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
            loss.backward()
            if step == 1 or step % PLOTTED_EVERY == 0:
                history[step] = ctx.get_stats()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 1 or step % PRINTED_EVERY == 0:
            latest, key = history[step], largest_scores(history[step])
            print(
                f"  step {step:3}/{steps}  loss {statistics.mean(losses[-PRINTED_EVERY:]):.2f}  "
                f"rms of {key} {latest[key].rms:7.1f}  {time.monotonic() - start:3.0f} s",
                flush=True,
            )
    return history


def largest_scores(stats: Mapping[str, Any]) -> str:
    return max((key for key in stats if key.endswith("scores/output")), key=lambda k: stats[k].rms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--plot", default="layers.png")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)  # the model is too small to gain from more
    if not options.eager:
        print("The first step of each run compiles. Without a C++ compiler, pass --eager.")
    print("As it is:", flush=True)
    history = train(False, options.steps, not options.eager)
    tx.plot_stats(history).savefig(options.plot)
    print(f"\n{history[max(history)]}\n\nSaved the plot to {options.plot}\n")
    print("With normalized queries and keys:", flush=True)
    train(True, options.steps, not options.eager)


if __name__ == "__main__":
    main()
