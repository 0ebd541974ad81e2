"""Auxiliary losses under DDP or FSDP2, with metrics pooled over the ranks.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [ddp|fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchextractx as tx

WIDTH = 16


class Block(nn.Module):
    """`decoder` is trained by the auxiliary loss alone, which neither wrapper sees by itself."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        code: Tensor = self.encoder(x).relu()
        tx.add_loss(self, "reconstruction", F.mse_loss(self.decoder(code), x.detach()))
        tx.add_metric(self, "active", (code > 0).float().mean(), weight=len(x))
        return x + code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wrapper", nargs="?", choices=["ddp", "fsdp"], default="ddp")
    wrapper = parser.parse_args().wrapper

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(0)
    blocks = [Block(), Block()]
    model: nn.Module = nn.Sequential(*blocks, nn.Linear(WIDTH, 1, bias=False), nn.Tanh()).to(device)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    torch.manual_seed(1 + rank)
    for step in range(1, 61):
        x = torch.randn(32 + 16 * rank, WIDTH, device=device)
        with tx.ExtraContext(model) as ctx:
            loss = F.mse_loss(model(x), x[:, :1].tanh())
            (loss + ctx.total_loss({"reconstruction": 0.1})).backward()
            if step % 20 == 0:
                ctx.add_metric("loss", loss, weight=len(x))
                ctx.add_metric("rows[int]", len(x), "sum")
                metrics = ctx.get_metrics(sync=True)  # every rank calls this
                if rank == 0:
                    print(f"step {step}:", *(f"{k} {v.item():.3g}" for k, v in metrics.items()))
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
