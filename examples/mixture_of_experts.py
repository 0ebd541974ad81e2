"""Train a small mixture-of-experts language model under torch.compile.

The routers record a balance loss, a z-loss and their experts' load; no forward() returns them.
The model is trained twice on Python's own documentation, with and without the balance loss.

    python examples/mixture_of_experts.py [--steps 400] [--plot expert_load.png] [--eager]
"""

import argparse
import os
import shutil
import sys
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchextractx as tx

BYTES, CONTEXT, BATCH = 256, 64, 16
WIDTH, HEADS, DEPTH, EXPERTS, TOP_K = 64, 4, 2, 8, 2


class MixtureOfExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Linear(WIDTH, EXPERTS * WIDTH)
        self.down = nn.Linear(EXPERTS * WIDTH, WIDTH, bias=False)

    def mix(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits = self.router(x)
        probabilities = logits.softmax(-1)
        chosen = torch.zeros_like(logits).scatter(-1, logits.topk(TOP_K).indices, 1.0)
        # At this size it is quickest to run every expert and keep the chosen ones' results.
        hidden = F.relu(self.up(x)).unflatten(-1, (EXPERTS, WIDTH))
        y = self.down((hidden * (probabilities * chosen).unsqueeze(-1)).flatten(-2))
        load = chosen.mean((0, 1)) / TOP_K
        balance = EXPERTS * (load * probabilities.mean((0, 1))).sum()
        return y, balance, logits.logsumexp(-1).square().mean(), load

    def forward(self, x: Tensor) -> Tensor:
        y, balance, z, load = self.mix(x)
        tx.add_loss(self, "balance", balance)
        tx.add_loss(self, "router_z", z)
        tx.add_metric(self, "load", load)
        return y


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = MixtureOfExperts()

    def attend(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        update: Tensor = self.project(heads.transpose(1, 2).flatten(-2))
        return x + update

    def forward(self, x: Tensor) -> Tensor:
        x = self.attend(x)
        update: Tensor = self.moe(self.moe_norm(x))
        return x + update


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(x)
        return logits


def train(text: Tensor, balance: float, steps: int, compiled: bool) -> dict[str, Tensor]:
    """Return each router's load at each step."""
    torch.manual_seed(0)
    model = LanguageModel().to(text.device)
    if compiled:
        model.compile(fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    history, start = [], time.monotonic()
    for step in range(1, steps + 1):
        windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        with tx.ExtraContext(model) as ctx:
            logits = model(windows[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
            (loss + ctx.total_loss({"balance": balance, "router_z": 1e-3})).backward()
            history.append(ctx.get_metrics(by_module=True))
            if step == 1 or step % 50 == 0:
                busiest = max(load.max().item() for load in history[-1].values())
                print(
                    f"  step {step:4}/{steps}  loss {loss.item():.3f}  busiest expert "
                    f"{busiest:4.0%}  {time.monotonic() - start:4.0f} s",
                    flush=True,
                )
            if step == steps:
                print(f"\n{ctx.summary()}\n")
        optimizer.step()
        optimizer.zero_grad()
    return {key: torch.stack([loads[key] for loads in history]).cpu() for key in history[0]}


def plot(runs: dict[str, dict[str, Tensor]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.2 * DEPTH), layout="constrained")
    columns = figure.subplots(DEPTH, len(runs), sharex=True, sharey=True, squeeze=False).T
    for column, (title, loads) in zip(columns, runs.items(), strict=True):
        for axes, (key, load) in zip(column, loads.items(), strict=True):
            axes.plot(load.numpy(), linewidth=0.8)
            axes.axhline(1 / EXPERTS, color="black", linestyle="--", label="even share")
            axes.set(title=f"{key}, {title}", xlabel="step", ylabel="each expert's share")
            axes.label_outer()
    columns[0][0].legend()
    figure.savefig(path, dpi=100)


def has_cpp_compiler() -> bool:
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", default="expert_load.png")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    # The model is too small to gain from more threads, and on a busy machine they wait for each
    # other at every operation.
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compiled = not options.eager and has_cpp_compiler()
    if compiled:
        print(f"Training on {device} with Inductor. The first step compiles, which takes a while.")
    else:
        print(f"{'' if options.eager else 'No C++ compiler found. '}Training eagerly on {device}.")
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    runs = {}
    for title, balance in {"with balance loss": 0.02, "without balance loss": 0.0}.items():
        print(f"{title.capitalize()}:", flush=True)
        runs[title] = train(text, balance, options.steps, compiled)
    plot(runs, options.plot)
    print(f"Saved the plot of expert load to {options.plot}")


if __name__ == "__main__":
    main()
