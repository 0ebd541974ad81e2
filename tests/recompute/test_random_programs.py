"""Random trees of checkpoints and injections give the results of plain calls, or say why not."""

import copy
import gc
import random
import re
import warnings

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import filled
from tests.helpers.reruns import TORCH, Offloading, plain
from tests.models import WIDTH, batch, close

pytestmark = pytest.mark.needs_torch(2, 8)

# With these alone, and torch's checkpoints, nothing may be refused.
EXACT = ["loss", "metric", "output", "steer", "mask", "remember", "pause"]
DELICATE = ["put", "put input", "put view", "get", "append", "add"]


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


class Node(nn.Module):
    def __init__(self, rng, depth, actions, wraps):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        count = rng.randint(1, 2) if depth else 0
        self.branches = nn.ModuleList(Node(rng, depth - 1, actions, wraps) for _ in range(count))
        self.plan = [(rng.choice(actions), rng.choice("ab")) for _ in range(rng.randint(1, 3))]
        self.plan += [(rng.choice(wraps), index) for index in range(count)]
        rng.shuffle(self.plan)

    def forward(self, given):
        x, ctx = self.linear(given).tanh(), tx.get_context(self)
        for action, key in self.plan:
            if callable(action):
                x = action(self.branches[key], x)
            elif action == "loss":
                tx.add_loss(self, key, x.square().mean())
            elif action == "metric":
                tx.add_metric(self, key, x.sum(), "sum")
            elif action == "output":
                tx.add_output(self, key, x.cos())
            elif action == "steer":
                x = x * ctx.get("gain", 1.0)
            elif action == "mask":
                x = x + x * ctx.get("mask", False)
                ctx["mask"] = x > 0
            elif action == "remember":
                memory = ctx.get("memory", {"items": []})["items"]
                x = x * (1 + sum(memory) / 10)
                memory.append(x.detach().mean())
            elif action == "pause":
                with ctx.paused(self):
                    tx.add_loss(self, key, x.sum())
            elif action.startswith("put"):
                ctx[key] = {"put": x.sin(), "put input": given, "put view": given[:1]}[action]
            elif action == "get":
                x = x * (2 + ctx.get(key, torch.zeros(())).mean())
            elif action == "append":
                ctx.get("list", []).append(x.sin())
            else:
                ctx["sum"] = ctx.get("sum", 0.0) + x.mean()
        return 1 * x


def run(model, x, backward_inside):
    x = x.clone().requires_grad_()
    with tx.ExtraContext(model) as ctx:
        ctx["gain"], ctx["memory"], ctx["list"] = 1.5, {"items": []}, []
        total = model(x).sum() + ctx.total_loss()
        shared = [ctx[key] for key in ("a", "b", "sum") if key in ctx] + ctx["list"]
        total = total + sum(h.sin().sum() for h in [*ctx.get_outputs().values(), *shared])
        if backward_inside:
            total.backward()
        seen = ctx.get_metrics(by_module=True), len(ctx["memory"]["items"]), len(ctx["list"])
    if not backward_inside:
        total.backward()
    return total, seen, x.grad, filled(model)


def check(seed, actions, wraps):
    """Return what the user was told, if anything. Otherwise the results have been compared."""
    rng = random.Random(seed)
    model, x = Node(rng, 2, actions, [plain, *wraps]), batch()
    twin = copy.deepcopy(model)
    pairs = [
        pair for pair in zip(model.modules(), twin.modules(), strict=True) if type(pair[0]) is Node
    ]
    handles = []
    for ours, theirs in pairs:
        theirs.plan = [(plain if callable(action) else action, key) for action, key in theirs.plan]
        if rng.random() < 0.2:
            handles += [tx.inject_losses(ours), tx.inject_losses(theirs)]
    expected = run(twin, x, True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        try:
            found = run(model, x, rng.random() < 0.5)
        except RuntimeError as error:
            caught.append(warnings.WarningMessage(str(error), RuntimeError, "", 0))
        for handle in handles:
            handle.remove()
        if caught:  # what a refused step leaves behind must not warn in a later test
            gc.collect()
    told = [str(warning.message) for warning in caught]
    if not told:
        close(found, expected, atol=1e-4)
    return told


@pytest.mark.parametrize("seed", range(60))
def test_torchs_checkpoints_are_exact(seed):
    assert check(seed, EXACT, TORCH.values()) == []


# When a forward raises, torch 2.11 leaves its checkpoint's generator open, and closing it can fail.
@pytest.mark.filterwarnings("ignore:Exception ignored .*_checkpoint_without_reentrant_generator")
@pytest.mark.parametrize("seed", range(120))
def test_any_program_is_right_or_names_the_call(seed):
    told = check(seed, EXACT + DELICATE, [*TORCH.values(), *[Offloading.apply] * (seed % 2)])
    named = r"(put|add_\w+)\('\w+'\)|shared object '\w+'|no longer `active`"
    assert not told or re.search(named, " ".join(told)), told
