import importlib.util

import pytest
import torch

import torchextractx as tx
from tests.distributed.wrapped import Net
from tests.integrations.oracle import launched
from tests.models import close, with_twin
from tests.stacks.two_ranks import (
    ACCUMULATION,
    BATCHES,
    KEYS,
    RATE,
    WEIGHTS,
    by_hand,
    import_deepspeed,
)

# Importing it patches torch, so only the ranks do.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")


class Decayed(Net):
    """With a penalty on a weight that ZeRO 3 frees right after its module's forward."""

    def terms(self, x):
        y, aux, size = super().terms(x)
        return y, aux + self.head.weight.square().sum(), size


def decay(module, args, output):
    return module.weight.square().sum()


def train(rank, stage, objective):
    with launched(rank, DS_ACCELERATOR="cpu"):
        deepspeed = import_deepspeed()

        # ZeRO 3 gathers a weight for backward only if the output of its module takes part.
        decays = objective != "losses alone"
        net, twin = with_twin((Decayed if decays else Net)(head=True))
        if decays:
            tx.tap(net, "head", losses={"aux": decay})
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": ACCUMULATION,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 1000,
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "stage3_prefetch_bucket_size": 0,
            },
        }
        optimizer = torch.optim.SGD(net.parameters(), RATE)
        engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
        for x in BATCHES.flatten(0, 1):
            with tx.ExtraContext(engine) as ctx:
                main, aux = engine(x[rank]).square().mean(), ctx.total_loss(WEIGHTS)
                assert set(ctx.get_losses(by_module=True)) == {*KEYS, *["head/aux"] * decays}
                if objective == "loss.backward()":
                    (main + aux).backward()
                else:
                    engine.backward(aux if objective == "losses alone" else main + aux)
            engine.step()
        with deepspeed.zero.GatheredParameters(list(net.parameters())):
            close(list(net.parameters()), by_hand(twin, main=objective != "losses alone"))


@pytest.mark.parametrize("objective", ["joint", "loss.backward()", "losses alone"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(ranks, stage, objective):
    ranks(train, stage, objective)
