import pytest
import torch

from tests.distributed.wrapped import OBJECTIVES, Net, Penalised, step
from tests.helpers.ranks import WORLD
from tests.models import batch, close, with_twin

pytestmark = pytest.mark.needs_torch(2, 8, reason="FSDP1 on the CPU")


def train(rank, setting, objective):
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    net, twin = with_twin(Net(head=True))
    net.reentrant = {"checkpoint": False, "reentrant": True}.get(setting)
    model = fsdp.FullyShardedDataParallel(
        net,
        auto_wrap_policy=ModuleWrapPolicy({Penalised}),
        device_id=torch.device("cpu"),
        use_orig_params=setting != "flat",
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE if setting == "prefetch" else None,
    )
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, twin)]
    for _ in range(3):
        inputs = [batch(requires_grad=True) for _ in range(WORLD)]
        for x in inputs:
            y, aux, _ = twin.terms(x)
            ((aux if objective == "losses alone" else y.mean() + aux) / WORLD).backward()
        step(model, model, inputs[rank], objective)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with model.summon_full_params(model):
        close([p.clone() for p in model.parameters()], list(twin.parameters()))
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("objective", [each for each in OBJECTIVES if each != "separate backward"])
@pytest.mark.parametrize("setting", ["prefetch", "no prefetch", "flat", "checkpoint", "reentrant"])
def test_parameters_match_the_twin(ranks, setting, objective):
    ranks(train, setting, objective)


def twice(rank):
    with pytest.raises(RuntimeError, match=r"FSDP1.*only one backward"):
        train(rank, "no prefetch", "separate backward")


def test_a_second_backward_is_refused(ranks):
    ranks(twice)
