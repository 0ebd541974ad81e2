"""Train a small mixture of experts with Lightning. The router's balance loss and the experts' load
reach the objective and the logs through one callback.

    pip install ".[lightning]"
    python examples/lightning_callback.py
"""

import tempfile

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchextractx as tx
from torchextractx.integrations.lightning import ExtraContextCallback


class Experts(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        count = len(self.experts)
        scores = self.router(x).softmax(-1)
        chosen = F.one_hot(scores.argmax(-1), count).to(scores.dtype)
        load = chosen.mean(0)
        tx.add_loss(self, "balance", count * (load * scores.mean(0)).sum())
        tx.add_metric(self, "load", load, weight=len(x))
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        gates: Tensor = chosen * scores
        return (outputs * gates.unsqueeze(1)).sum(-1)


class Regressor(L.LightningModule):
    """Knows nothing of what its layers record."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), Experts(16, 4), nn.GELU(), nn.Linear(16, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def validation_step(self, batch: list[Tensor]) -> None:
        x, y = batch
        self.log("val_loss", F.mse_loss(self.net(x), y))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def loader(rows: int) -> DataLoader[tuple[Tensor, ...]]:
    x = torch.randn(rows, 8)
    return DataLoader(TensorDataset(x, x[:, :2].abs().sum(1, keepdim=True)), batch_size=32)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            callbacks=[ExtraContextCallback(loss_weights={"balance": 0.1})],
            max_epochs=4,
            accumulate_grad_batches=2,
            log_every_n_steps=8,
            logger=CSVLogger(folder),
            devices=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Regressor(), loader(1024), loader(256))
    for name, value in sorted(trainer.callback_metrics.items()):
        print(f"{name:18}{value:.3f}")


if __name__ == "__main__":
    main()
