import pytest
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
