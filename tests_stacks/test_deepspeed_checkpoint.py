"""DeepSpeed's own activation checkpoints, which keep their function and output unlike torch's."""

import importlib.util

import pytest

import torchextractx as tx
from tests.integrations.oracle import launched
from tests.models import Stack, batch, close, gradients, with_twin

# Importing it patches torch, so only the ranks do.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


def train(rank, name):
    with launched(rank, DS_ACCELERATOR="cpu"):
        from deepspeed.runtime.activation_checkpointing import checkpointing

        (model, twin), x = with_twin(Stack(3)), batch(requires_grad=True)
        with tx.ExtraContext(model) as ctx:
            y = x
            for layer in model.layers:
                y = getattr(checkpointing, name)(layer, y)
            (y.mean() + ctx.total_loss().square()).backward()
            assert len(ctx.losses["aux"]) == 3
        y, aux, _ = twin.terms(x)
        (y.mean() + aux.square()).backward()
        close(gradients(model), gradients(twin))


@pytest.mark.parametrize("name", ["checkpoint", "non_reentrant_checkpoint"])
def test_a_loss_in_a_checkpoint_is_recorded_once_with_its_exact_gradient(ranks, name):
    ranks(train, name)
