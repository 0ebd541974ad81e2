"""Accelerate and Lightning Fabric, with accumulation on two ranks."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import torchextractx as tx
from tests.distributed.wrapped import Net
from tests.integrations.oracle import launched
from tests.models import close, with_twin
from tests.stacks.two_ranks import ACCUMULATION, BATCHES, KEYS, RATE, WEIGHTS, by_hand


def objective(model, x):
    with tx.ExtraContext(model) as ctx:
        loss = model(x).square().mean() + ctx.total_loss(WEIGHTS)
        assert list(ctx.get_losses(by_module=True)) == KEYS
        assert list(ctx.get_outputs(by_module=True)) == ["layers.1.mix/h"]
        assert ctx.get_module_prefixes(next(m for m in model.modules() if type(m) is Net)) == [""]
    return loss


def with_accelerate(rank):
    from accelerate import Accelerator

    net, twin = with_twin(Net(head=True))
    with launched(rank):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), RATE))
        assert isinstance(model, DistributedDataParallel)
        tx.tap(model, "layers.1.mix", outputs="h")
        for x in BATCHES.flatten(0, 1):
            with accelerator.accumulate(model):
                accelerator.backward(objective(model, x[rank]))
                optimizer.step()
                optimizer.zero_grad()
    close(list(net.parameters()), by_hand(twin))


def with_fabric(rank):
    from lightning.fabric import Fabric

    net, twin = with_twin(Net(head=True))
    with launched(rank):
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), RATE))
        tx.tap(model, "layers.1.mix", outputs="h")
        for step in BATCHES:
            for index, x in enumerate(step):
                with fabric.no_backward_sync(model, enabled=index + 1 < ACCUMULATION):
                    fabric.backward(objective(model, x[rank]) / ACCUMULATION)
            optimizer.step()
            optimizer.zero_grad()
    close(list(net.parameters()), by_hand(twin))


def test_accelerate(ranks):
    pytest.importorskip("accelerate")
    ranks(with_accelerate)


def test_fabric(ranks):
    pytest.importorskip("lightning")
    ranks(with_fabric)
