"""DeepSpeed's own activation checkpoints, which keep their function and output unlike torch's."""

import importlib.util
import warnings

import pytest

import torchextractx as tx
from tests.integrations.oracle import launched
from tests.models import Stack, batch, close, gradients, with_twin

# Importing it patches torch, so only the ranks do.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


def train(rank, name, injected):
    with launched(rank, DS_ACCELERATOR="cpu"):
        from deepspeed.runtime.activation_checkpointing import checkpointing

        (model, twin), x = with_twin(Stack(3)), batch(requires_grad=True)
        for layer in model.layers if injected else ():
            tx.inject_losses(layer)
        with tx.ExtraContext(model) as ctx, warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "The injected")
            y = x
            for layer in model.layers:
                y = getattr(checkpointing, name)(layer, y)
            (y.mean() + ctx.total_loss().square()).backward()
            assert len(ctx.losses["aux"]) == 3
        assert not any("injected" in str(warning.message) for warning in caught)
        y, aux, _ = twin.terms(x)
        (y.mean() + (aux if injected else aux.square())).backward()
        close(gradients(model), gradients(twin))


@pytest.mark.parametrize("injected", [False, True])
@pytest.mark.parametrize("name", ["checkpoint", "non_reentrant_checkpoint"])
def test_a_loss_in_a_checkpoint_is_recorded_once_with_its_exact_gradient(ranks, name, injected):
    ranks(train, name, injected)
