"""A model whose attention weights lie inside a forward, and a twin path that returns them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import WIDTH, close, gradients


def function_modes():
    """How many torch function modes are on. A default device is one."""
    return torch._C._len_torch_function_stack()


def entropy(weights):
    return -(weights * weights.log()).sum(-1).mean()


class Attention(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.qkv, self.reentrant = nn.Linear(WIDTH, 3 * WIDTH), reentrant

    def attend(self, q, k, v):
        return F.softmax(q @ k.mT / 4, dim=-1) @ v

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.reentrant is None:
            return self.attend(q, k, v)
        return checkpoint(self.attend, q, k, v, use_reentrant=self.reentrant)


class Block(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.attention, self.mlp = Attention(reentrant), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.mlp(x + self.attention(x)).tanh()


class Transformer(nn.Module):
    """`around` checkpoints each block, and `inside` a part of each attention."""

    def __init__(self, around=None, inside=None):
        super().__init__()
        self.blocks, self.around = nn.ModuleList([Block(inside) for _ in range(3)]), around

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.around is None else checkpoint(block, x, use_reentrant=self.around)
        return x.softmax(-1)  # outside the tapped modules


def by_hand(model, x):
    """Train one step with doubled attention weights, and return what the taps should see."""
    total, seen = 0, []
    for block in model.blocks:
        q, k, v = block.attention.qkv(x).chunk(3, -1)
        scores = q @ k.mT / 4
        weights = 2 * scores.softmax(-1)
        weights.retain_grad()
        x = x + weights @ v
        seen.append((scores.amax(), x, weights))
        total = total + entropy(weights)
        x = block.mlp(x).tanh()
    (x.softmax(-1).square().sum() + total).backward()
    return [[peak, x, weights.grad] for peak, x, weights in seen]


def check_call_taps(model, prepare=lambda model: model):
    """Two steps with a tap that replaces, records and watches, and one on an operator."""
    twin, x = copy.deepcopy(model), torch.randn(2, 5, WIDTH, requires_grad=True)
    expected, run, modes_before = by_hand(twin, x), prepare(model), function_modes()
    softmax = tx.tap(
        model,
        Attention,
        lambda module, args, weights: 2 * weights,
        calls="softmax",
        losses={"entropy": lambda module, args, weights: entropy(weights)},
        metrics={"peak": lambda module, args, weights: args[0].amax()},
        gradients="weights",
    )
    with softmax, tx.tap(model, Block, calls="add", outputs={"sum": lambda m, a, y: y.detach()}):
        for _ in range(2):
            model.zero_grad()
            with tx.ExtraContext(model) as ctx:
                (run(x).square().sum() + ctx.total_loss()).backward()
                peaks, sums = ctx.get_metrics(by_module=True), ctx.get_outputs()["sum"]
                at_weights = ctx.get_gradients()["weights"]
                assert len(ctx.losses["entropy"]) == len(sums) == 3
            found = [
                [peaks[f"blocks.{i}.attention/peak"], sums[i], at_weights[i]] for i in range(3)
            ]
            close(found, expected)
            close(gradients(model), gradients(twin))
        assert function_modes() == modes_before
        close(model.eval()(x), twin(x))  # without a context, the hook does not run
