"""`ExtraContextTrainer` under FSDP2 on two ranks, and under DeepSpeed on one."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers.project import ROOT
from tests.helpers.ranks import WORLD
from tests.integrations.oracle import launched
from tests.models import close
from tests.stacks.mixtral import RATE, SGD, WEIGHT, hook_routers, mixtral, tap_routers, trained
from tests.stacks.two_ranks import import_deepspeed

transformers = pytest.importorskip("transformers", minversion="5")

from torchextractx.integrations.transformers import ExtraContextTrainer  # noqa: E402

IDS = torch.randint(3, 32, (16, 5), generator=torch.Generator().manual_seed(0))


def by_hand(world):
    """The trained parameters, and the mean z-loss of a batch."""
    twin = mixtral()
    terms, optimizer = hook_routers(twin), torch.optim.SGD(twin.parameters(), RATE)
    for step in IDS.split(4 * world)[:2]:
        for ids in step.split(2):
            ((twin(ids, labels=ids).loss + WEIGHT * sum(terms[-2:])) / (2 * world)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return trained(twin), 2 * torch.stack(terms).mean().item()


def trainer_for(model, **options):
    tap_routers(model)
    trainer = ExtraContextTrainer(
        model,
        transformers.TrainingArguments(**{**SGD, **options}),
        train_dataset=[{"input_ids": row, "labels": row} for row in IDS],
        loss_weights={"z": WEIGHT},
        by_module=True,
    )
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def check(trainer, parameters, world):
    expected, z = by_hand(world)
    close(parameters, expected)
    entry = trainer.state.log_history[0]
    layers = [entry[f"loss/model.layers.{index}.mlp.gate/z"] for index in range(2)]
    assert (entry["loss/z"], sum(layers)) == pytest.approx((z, z), rel=1e-4)


def with_fsdp2(rank, folder, checkpoints):
    import accelerate

    with launched(rank):
        trainer = trainer_for(mixtral(), output_dir=folder, ddp_backend="gloo")
        # Accelerate ignores FSDP on the CPU, so this does what its launcher would.
        state = trainer.accelerator.state
        state.distributed_type, trainer.is_fsdp_enabled = accelerate.DistributedType.FSDP, True
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            activation_checkpointing=checkpoints,
        )
        trainer.model.config.use_cache = False
        trainer.train()
        check(trainer, [shard.full_tensor() for shard in trained(trainer.model)], WORLD)


@pytest.mark.needs_torch(2, 8)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_fsdp2(ranks, tmp_path, checkpoints):
    ranks(with_fsdp2, str(tmp_path), checkpoints)


def with_deepspeed(stage):
    deepspeed = import_deepspeed()
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10000},
    }
    with launched(0, WORLD_SIZE=1, LOCAL_WORLD_SIZE=1):
        model = mixtral()
        trainer = trainer_for(model, deepspeed=config, use_cpu=False)
        trainer.train()
        assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            check(trainer, trained(model), 1)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
def test_deepspeed_on_one_rank():
    """With two ranks on the CPU, accelerate cannot gather."""
    device = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": device, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", __name__]
    subprocess.run(command, env={**os.environ, **variables}, check=True, timeout=600)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", None, 1, 0)
    for stage in (2, 3):
        with_deepspeed(stage)
