import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.distributed.wrapped import full_gradient
from tests.helpers.ranks import WORLD
from tests.models import WIDTH, batch, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 8)


def tapped_between_the_layers(rank, local):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    model, twin = with_twin(nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH)))
    plan = {"0": parallel.ColwiseParallel(use_local_output=local), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan)
    x = batch()
    hidden = twin[:2](x)
    (twin(x).mean() + hidden.square().sum()).backward()
    tx.tap(model, "1", losses={"e": lambda module, args, out: out.square().sum()}, outputs="h")
    tx.tap(model, ["0", "2"], outputs="own")
    with tx.ExtraContext(model) as ctx:
        (model(x).mean() + ctx.total_loss()).backward()
        seen = hidden.chunk(WORLD, -1)[rank] if local else hidden
        close(ctx.get_losses()["e"], seen.square().sum())
        outputs = {key: value[0] for key, value in ctx.get_outputs(by_module=True).items()}
        close(outputs, {"0/own": twin[0](x), "1/h": seen, "2/own": twin(x)})
    close([full_gradient(parameter) for parameter in model.parameters()], gradients(twin))


@pytest.mark.parametrize("local", [True, False], ids=["the local shard", "a DTensor"])
def test_what_a_tap_sees(ranks, local):
    ranks(tapped_between_the_layers, local)


def parallel_pair(local_output):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    model, twin = with_twin(nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)))
    row = parallel.RowwiseParallel(use_local_output=local_output)
    plan = {"0": parallel.ColwiseParallel(), "1": row}
    return parallel.parallelize_module(model, init_device_mesh("cpu", (WORLD,)), plan), twin


def nan_on_one_rank(rank, compiled):
    model, _ = parallel_pair(True)
    extremes = {"max": lambda m, args, y: y.max(), "min": lambda m, args, y: y.min()}
    tx.tap(model, "0", metrics=extremes)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for faulty in (None, *range(WORLD)):
        model[0].bias.data.to_local()[0] = torch.nan if rank == faulty else 0
        with tx.ExtraContext(model) as ctx:
            run(batch()).sum().item()
            found = [value.isnan().item() for value in ctx.get_metrics().values()]
        assert found == [faulty is not None] * 2


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.needs_torch(2, 11))]
)
def test_an_extreme_keeps_the_nan_of_any_rank(ranks, compiled):
    ranks(nan_on_one_rank, compiled)


def beside_a_dtensor(rank, read):
    (model, twin), x = parallel_pair(False), batch()
    tx.tap(model, nn.Linear, losses={"e": lambda module, args, y: y.square().mean()})
    with tx.ExtraContext(model) as ctx:
        loss = model(x).sum()
        recorded = (
            ctx.get_losses()["e"] / 2 if read == "get_losses" else getattr(ctx, read)({"e": 0.5})
        )
        (loss + recorded).backward()
    (twin(x).sum() + (twin[0](x).square().mean() + twin(x).square().mean()) / 2).backward()
    close([full_gradient(parameter) for parameter in model.parameters()], gradients(twin))


@pytest.mark.parametrize("read", ["total_loss", "pop_loss", "get_losses"])
def test_the_main_loss_may_be_a_dtensor(ranks, read):
    ranks(beside_a_dtensor, read)
