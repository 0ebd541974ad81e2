"""Random module trees and call sequences give the same results eagerly and compiled."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import WIDTH, batch, close, gradients

pytestmark = pytest.mark.needs_torch(2, 11)

OPS = {"a": "sum", "b": "mean", "c": "max", "d": "min"}
ACTIONS = ["loss", "loss", "metric", "weighted", "output", "put", "get", "overwrite"]


class Node(nn.Module):
    def __init__(self, rng, depth, pool):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.branches = nn.ModuleList()
        for _ in range(rng.randint(1, 2) if depth else 0):
            shared = pool and rng.random() < 0.25
            self.branches.append(rng.choice(pool) if shared else Node(rng, depth - 1, pool))
        plan = [(rng.choice(ACTIONS), rng.choice(list(OPS))) for _ in range(rng.randint(1, 3))]
        plan += [(rng.choice(["call", "call", "checkpoint"]), i) for i in range(len(self.branches))]
        rng.shuffle(plan)
        self.plan = tuple(plan)
        pool.append(self)

    def forward(self, x):
        x = self.linear(x).tanh()
        for action, key in self.plan:
            if action == "call":
                x = self.branches[key](x)
            elif action == "checkpoint":
                x = checkpoint(self.branches[key], x, use_reentrant=False)
            elif action == "loss":
                tx.add_loss(self, key, x.square().mean(0), OPS[key])
            elif action == "metric":
                tx.get_context(self).add_metric(key, x.sum(), OPS[key])
            elif action == "weighted":
                tx.add_metric(self, "w", x.mean(), weight=x.abs().sum())
            elif action == "output":
                tx.add_output(self, key, x, "cat" if key in "ab" else None)
            elif action == "put":
                tx.get_context(self).put(key, x.mean())
            elif action == "get":
                x = x * (2 + tx.get_context(self).get(key, 0.0))
            else:
                x = x * 1
                tx.add_output(self, "before", x)
                x = x.neg_()
        return x


def run(model, inputs):
    with tx.ExtraContext(model) as ctx:
        total = sum(model(x).sum() for x in inputs)
        reads = [
            read(by_module=by_module)
            for read in (ctx.get_losses, ctx.get_outputs, ctx.get_metrics)
            for by_module in (False, True)
        ]
        raw = ctx.losses
    (total + sum(value.sin().sum() for read in reads[:4] for value in read.values())).backward()
    filled = [torch.zeros(()) if gradient is None else gradient for gradient in gradients(model)]
    return reads, raw, filled


@pytest.mark.parametrize("seed", range(12))
def test_eager_and_compiled_agree(compiler, seed):
    rng = random.Random(seed)
    model = Node(rng, 2, [])
    twin = copy.deepcopy(model)
    nodes = [module for module in model.modules() if isinstance(module, Node)]
    compiler.each([model] if seed % 2 else rng.sample(nodes[1:], 2))
    inputs = [batch(), batch()]
    with torch._dynamo.config.patch(recompile_limit=32):
        actual, expected = run(model, inputs), run(twin, inputs)
    close(actual, expected, atol=1e-4)
    assert [list(read) for read in actual[0]] == [list(read) for read in expected[0]]
