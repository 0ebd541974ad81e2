"""A short port of distilgpt2, with two of the usual mistakes. `compare` names both.

python examples/porting.py [--plot differences.png]
"""

import argparse
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import torchextractx as tx

NAME, WIDTH, HEADS = "distilbert/distilgpt2", 768, 12


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.c_attn(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, gelu: str) -> None:
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.act = nn.GELU(gelu)

    def forward(self, x: Tensor) -> Any:
        return self.c_proj(self.act(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, gelu: str) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), MLP(gelu)

    def forward(self, x: Tensor) -> Any:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Port(nn.Module):
    def __init__(self, gelu: str) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50257, WIDTH), nn.Embedding(1024, WIDTH)
        self.h, self.ln_f = nn.ModuleList(Block(gelu) for _ in range(6)), nn.LayerNorm(WIDTH)

    def forward(self, ids: Tensor) -> Any:
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1])[None])
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


def port_of(original: nn.Module, mended: bool) -> Port:
    """The original keeps its matrices transposed, and uses the tanh form of GELU."""
    port, weights = Port("tanh" if mended else "none"), original.state_dict()
    for name, ours in port.state_dict().items():
        # The mistake: going by the shape, which a square matrix does not give away.
        is_transposed = ".c_" in name if mended else weights[name].shape != ours.shape
        ours.copy_(weights[name].t() if is_transposed else weights[name])
    return port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="where to save a picture of the first comparison")
    options = parser.parse_args()
    original = transformers.AutoModel.from_pretrained(NAME).eval()
    text = "A port that runs, and gives plausible text, can still be wrong."
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids

    def check(port: Port) -> Any:
        return tx.compare(original, port, lambda m: m(ids).last_hidden_state, lambda m: m(ids))

    report = check(port_of(original, mended=False))
    print(report)
    print("\nFaulty:", *sorted({row.module.split(".", 2)[-1] for row in report.differences}))
    if options.plot:
        report.plot().savefig(options.plot)
    print("\nWith the tanh form of GELU, and every matrix transposed:")
    report = check(port_of(original, mended=True))
    print(report)
    report.assert_close()


if __name__ == "__main__":
    main()
