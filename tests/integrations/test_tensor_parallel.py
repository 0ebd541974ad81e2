"""Both trainers on two ranks that share each batch."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchextractx as tx
from tests.distributed.wrapped import full_gradient
from tests.helpers.ranks import WORLD
from tests.integrations.oracle import launched
from tests.models import WIDTH, batch, close, gradients

pytestmark = pytest.mark.needs_torch(2, 8)


def under_lightning(rank, local_output, part=False):
    import lightning.pytorch as pl
    from torch.distributed.tensor import parallel

    from torchextractx.integrations.lightning import ExtraContextCallback

    class Model(pl.LightningModule):
        def configure_model(self):
            row = parallel.RowwiseParallel(use_local_output=local_output)
            plan = {"0": parallel.ColwiseParallel(), "1": row}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

        def training_step(self, x):
            y = self.net(x)
            tx.add_metric(self, "rows", len(x), op="sum")
            tx.add_metric(self, "total", y.sum(), op="sum")
            tx.add_metric(self, "part", rank * part + 1, op="sum")
            tx.add_metric(self, "peak", rank, op="max")
            tx.add_loss(self, "l1", y.abs().mean())
            return y.square().mean()

        def validation_step(self, x):
            tx.add_metric(self, "rows", len(x), op="sum")

        def on_after_backward(self):
            close([full_gradient(parameter) for parameter in self.parameters()], gradients(twin))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, foreach=False)

    model, x, steps = Model(), batch(8), []
    model.net = nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH))
    twin = copy.deepcopy(model.net)
    (twin(x).square().mean() + twin(x).abs().mean()).backward()
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    with launched(rank, MASTER_PORT=1):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=WORLD,
            strategy=pl.strategies.ModelParallelStrategy(1, WORLD),
            callbacks=[ExtraContextCallback(on_step=steps.append)],
            max_epochs=1,
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(model, DataLoader(x, batch_size=8), DataLoader(x, batch_size=4))
    logged = {key: value.item() for key, value in trainer.callback_metrics.items()}
    assert (logged["rows"], logged["val_rows"], steps[0]["rows"], logged["peak"]) == (8, 8, 8, 1)
    assert logged["total"] == pytest.approx(twin(x).sum().item(), rel=1e-4)


@pytest.mark.parametrize("local_output", [True, False], ids=["a plain loss", "a DTensor loss"])
def test_lightning(ranks, local_output):
    pytest.importorskip("lightning")
    ranks(under_lightning, local_output)


def summing_shards(rank):
    with pytest.raises(ValueError, match="'part' differs between ranks that share a batch"):
        under_lightning(rank, True, part=True)


def test_a_sum_over_shards_is_refused(ranks):
    pytest.importorskip("lightning")
    ranks(summing_shards)


def under_transformers(rank, folder):
    import transformers
    from torch.distributed.device_mesh import init_device_mesh

    from torchextractx.integrations.transformers import ExtraContextTrainer

    class Model(nn.Linear):
        def forward(self, x, labels):
            tx.add_metric(self, "rows", len(x), op="sum")
            return {"loss": super().forward(x).mean()}

    class SameBatch(ExtraContextTrainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, batch_size=4)

    data = [{"x": x, "labels": 0} for x in batch(8)]
    options = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    with launched(rank):
        arguments = transformers.TrainingArguments(
            folder, max_steps=2, ddp_backend="gloo", **options
        )
        trainer = SameBatch(Model(WIDTH, 1), arguments, train_dataset=data)
        # Accelerate sets up tensor parallelism only on an accelerator, and would leave this mesh.
        mesh = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("tp",))
        trainer.accelerator.state.device_mesh = mesh
        trainer.train()
    assert trainer.state.log_history[-1]["rows"] == 8


def test_transformers(ranks, tmp_path):
    pytest.importorskip("transformers")
    ranks(under_transformers, str(tmp_path))
