"""The loop that each framework must match on two ranks, and DeepSpeed's setup."""

import torch

from tests.helpers.ranks import WORLD
from tests.models import WIDTH

RATE = 0.05
STEPS, ACCUMULATION = 3, 2
WEIGHTS = {"aux": 0.5}
KEYS = ["layers.0/aux", "layers.1/aux", "aux"]
# By optimizer step, batch of the step, and rank.
BATCHES = torch.randn(
    STEPS, ACCUMULATION, WORLD, 4, WIDTH, generator=torch.Generator().manual_seed(1)
)


def by_hand(twin, main=1):
    """One process that sees every batch. Returns the trained parameters."""
    optimizer = torch.optim.SGD(twin.parameters(), RATE)
    for step in BATCHES:
        for x in step.flatten(0, 1):
            y, aux, _ = twin.terms(x)
            ((main * y.square().mean() + WEIGHTS["aux"] * aux) / ACCUMULATION / WORLD).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(twin.parameters())


def import_deepspeed():
    """Without its shared-memory op, which takes minutes to compile. It then uses gloo for all."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
