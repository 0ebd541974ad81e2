"""`nn.DataParallel`'s own replication and threads, with the CPU standing in for the devices."""

import pytest
from torch import nn

import torchextractx as tx
from tests.helpers.attach import energy
from tests.helpers.threads import run_threads
from tests.models import Stack, batch, close, gradients, with_twin


def replicate(model):
    """What `torch.nn.parallel.replicate` does, which itself needs an accelerator."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module._modules.items()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter * 1)
    return replicas[model]


def test_replicas_record_for_their_originals():
    model, twin = with_twin(Stack())
    inputs, seen = [batch(), batch()], []
    tx.tap(
        model, "layers.1.mix", metrics={"e": lambda *call: seen.append(call[0]) or energy(*call)}
    )
    with tx.ExtraContext(nn.DataParallel(model)) as ctx:
        replicas = [replicate(model) for _ in inputs]
        run_threads(*[lambda r=r, x=x: r(x) for r, x in zip(replicas, inputs, strict=True)])
        assert set(ctx.get_losses(by_module=True)) == {"layers.0/aux", "layers.1/aux"}
        assert "layers.1.mix/e" in ctx.get_metrics(by_module=True)
        ctx.total_loss().backward()
    sum(twin.terms(x)[1] for x in inputs).backward()
    close(gradients(model), gradients(twin))
    assert set(seen) == {replica.layers[1].mix for replica in replicas}


def test_outputs_of_replicas_warn_of_their_order_once():
    model = Stack()
    tx.tap(model, "layers.1.mix", outputs="h")
    with tx.ExtraContext(nn.DataParallel(model)) as ctx:
        with pytest.warns(UserWarning, match="DataParallel the parts of 'h'.*order") as caught:
            run_threads(*[lambda: replicate(model)(batch())] * 2)
        assert len(caught) == 1
        assert list(ctx.get_outputs(by_module=True)) == ["layers.1.mix/h"]
        ctx.total_loss()
