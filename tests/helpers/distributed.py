"""What the ranks run for both the eager and the compiled tests of pipelines and DTensors."""

import torch
from torch import nn, tensor

import torchextractx as tx
from tests.helpers.ranks import WORLD
from tests.models import Stack, batch, close, gradients, with_twin

MICROBATCHES = 4


def pipeline(rank, schedule_name, backend=None):
    from torch.distributed import pipelining

    count = WORLD * (2 if "Interleaved" in schedule_name else 1)
    parts, twins = with_twin(torch.nn.ModuleList(Stack(1) for _ in range(count)))
    mine = range(rank, count, WORLD)
    stages = []
    for index in mine:
        tx.inject_losses(parts[index], {"aux": 0.5})
        if backend is not None:
            parts[index].compile(backend=backend, fullgraph=True)
        stages.append(pipelining.PipelineStage(parts[index], index, count, torch.device("cpu")))
    loss_fn = torch.nn.functional.mse_loss
    schedule = getattr(pipelining, schedule_name)(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=loss_fn
    )
    for _ in range(2):  # the first step runs an extra forward
        x, target = batch(8), batch(8)
        expected = {index: 0 for index in range(count)}
        for hidden, wanted in zip(x.chunk(MICROBATCHES), target.chunk(MICROBATCHES), strict=True):
            total = 0
            for index, twin in enumerate(twins):
                hidden, aux, _ = twin.terms(hidden)
                total, expected[index] = total + 0.5 * aux, expected[index] + aux
            ((total + loss_fn(hidden, wanted)) / MICROBATCHES).backward()
        with tx.ExtraContext(parts) as ctx:
            schedule.step(x) if rank == 0 else schedule.step(target=target)
            logged = {f"{index}.layers.0/aux": expected[index] for index in mine}
            close(ctx.get_losses(by_module=True), logged)
        for index in mine:
            close(gradients(parts[index]), gradients(twins[index]))
        parts.zero_grad()
        twins.zero_grad()


def dtensors(rank, compiled=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    mesh, model = init_device_mesh("cpu", (2,)), nn.Identity()
    weight = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).requires_grad_()
    partial = DTensor.from_local(tensor(rank + 1.0), mesh, [Partial()])

    def record():
        tx.add_loss(model, "z", weight.square().sum())
        tx.add_metric(model, "m", partial, "sum")

    with tx.ExtraContext(model) as ctx:
        (torch.compile(record, backend="aot_eager", fullgraph=True) if compiled else record)()
        ctx.add_loss("z", tensor(1.0))
        ctx.add_metric("m", 10.0)
        assert (ctx.total_loss(), ctx.get_metrics()["m"]) == (15, 13)
        assert ctx.get_metrics(sync=True)["m"] == 23
        ctx.total_loss().backward()
    close(weight.grad.full_tensor(), 2 * torch.arange(4.0))


def unused_dtensor_term(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, model = init_device_mesh("cpu", (2,)), nn.Identity()
    weight = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).requires_grad_()

    def forward():
        tx.add_loss(model, "unused", weight.sqrt().sum())
        tx.add_loss(model, "used", weight.square().sum())
        return (3 * weight).sum().full_tensor()

    with tx.ExtraContext(model) as ctx:
        y = torch.compile(forward, backend="aot_eager", fullgraph=True)()
        (y + ctx.get_losses()["used"]).backward()
    close(weight.grad.full_tensor(), 3 + 2 * torch.arange(4.0))
