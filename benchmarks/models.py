"""The benchmark's blocks. Each contender gets its own copy of this module, with its own `tx`, so
that they share neither code objects nor compiled graphs."""

import torch
from torch import Tensor, nn

import torchextractx as tx

EXPERTS = 4


class Block(nn.Module):
    """A soft mixture of experts with one loss and one metric."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS)
        self.experts = nn.Linear(width, EXPERTS * width)
        self.critic = nn.Linear(width, 1)

    def terms(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.router(x)
        gates = scores.softmax(-1)
        answers = self.experts(x).tanh().unflatten(-1, (EXPERTS, -1))
        y = x + (answers * gates[..., None]).sum(-2)
        loss = self.critic(y).square().mean() + scores.logsumexp(-1).square().mean()
        return y, loss, gates.detach().amax(-1).mean()

    def forward(self, x: Tensor) -> Tensor:
        y, loss, confidence = self.terms(x)
        tx.add_loss(self, "aux", loss)
        tx.add_metric(self, "confidence", confidence)
        return y


class ChainedBlock(Block):
    """The other spelling, which is the only one that 0.2.0 has."""

    def forward(self, x: Tensor) -> Tensor:
        y, loss, confidence = self.terms(x)
        tx.get_context(self).add_loss("aux", loss)
        tx.get_context(self).add_metric("confidence", confidence)
        return y


class CostlyBlock(Block):
    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        tx.add_metric(self, "spectrum", lambda: torch.linalg.svdvals(y.detach()))
        return y


class SilentBlock(Block):
    """The source of `Block` without its two calls."""

    def forward(self, x: Tensor) -> Tensor:
        return self.terms(x)[0]


class Net(nn.Module):
    def __init__(self, width: int, depth: int, block: type[Block] = Block) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x


class ByHandBlock(Block):
    forward = Block.terms


class ByHandNet(Net):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__(width, depth, ByHandBlock)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        losses, metrics = [], []
        for block in self.blocks:
            x, loss, metric = block(x)
            losses.append(loss)
            metrics.append(metric)
        return x, torch.stack(losses).sum(), torch.stack(metrics).mean()


def by_hand_language_model(demo) -> nn.Module:
    """The demo's model, with its terms returned through each forward."""

    class Mixture(demo.MixtureOfExperts):
        forward = demo.MixtureOfExperts.mix

    class Layer(demo.Block):
        def forward(self, x):
            x = self.attend(x)
            y, *terms = self.moe(self.moe_norm(x))
            return x + y, terms

    class Model(demo.LanguageModel):
        def forward(self, tokens):
            x, rows = self.embedding(tokens) + self.position, []
            for block in self.blocks:
                x, terms = block(x)
                rows.append(terms)
            balance, z, load = [torch.stack(column) for column in zip(*rows, strict=True)]
            return self.head(x), balance.sum() + z.sum(), load.mean(0)

    demo.MixtureOfExperts, demo.Block = Mixture, Layer
    return Model()
