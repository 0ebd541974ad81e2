import pytest
import torch

import torchextractx as tx
from tests.models import close
from tests.stacks.mixtral import (
    RATE,
    WEIGHT,
    hook_routers,
    mixtral,
    tap_routers,
    trained,
    with_lora,
)

BATCHES = torch.randint(3, 32, (3, 2, 5), generator=torch.Generator().manual_seed(0))


def train(model, extra):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for ids in BATCHES:
        with tx.ExtraContext(model) as ctx:
            loss = model(ids, labels=ids, use_cache=False).loss + extra(ctx)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return trained(model)


@pytest.mark.parametrize("tapped", ["before", "after"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_lora_with_checkpoints(reentrant, tapped):
    model, twin = mixtral(), with_lora(mixtral())
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if tapped == "before":
        tap_routers(model)
    model = with_lora(model)
    if tapped == "after":
        tap_routers(model)
    terms = hook_routers(twin)
    expected = train(twin, lambda ctx: WEIGHT * (terms.pop() + terms.pop()))
    close(train(model, lambda ctx: ctx.total_loss({"z": WEIGHT})), expected)
