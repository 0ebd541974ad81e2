"""`nn.DataParallel`'s own replication and threads, with the CPU standing in for the devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

import torchextractx as tx
from tests.helpers.attach import energy
from tests.models import Layer, Stack, batch, close, gradients, with_twin


def replicate(model):
    """What `torch.nn.parallel.replicate` does, which itself needs an accelerator."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module._modules.items()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter * 1)
    return replicas[model]


class Summed(Layer):
    def forward(self, x):
        y, aux, _ = self.terms(x)
        tx.add_loss(self, "aux", aux, op="sum")
        return y


def test_replicas_record_for_their_originals():
    model, twin = with_twin(Stack(layer=Summed))
    inputs, seen = [batch(), batch()], []
    tx.tap(
        model, "layers.1.mix", metrics={"e": lambda *call: seen.append(call[0]) or energy(*call)}
    )
    with tx.ExtraContext(nn.DataParallel(model)) as ctx:
        replicas = [replicate(model) for _ in inputs]
        with ThreadPoolExecutor(2) as pool:  # as in nn.DataParallel, without the caller's variables
            list(pool.map(lambda replica, x: replica(x), replicas, inputs))
        assert set(ctx.get_losses(by_module=True)) == {"layers.0/aux", "layers.1/aux"}
        assert "layers.1.mix/e" in ctx.get_metrics(by_module=True)
        ctx.total_loss().backward()
    sum(twin.terms(x)[1] for x in inputs).backward()
    close(gradients(model), gradients(twin))
    assert set(seen) == {replica.layers[1].mix for replica in replicas}


def test_replicas_refuse_outputs_and_losses_without_an_op():
    model = Stack()
    tx.tap(model, "layers.1.mix", outputs="h")
    with tx.ExtraContext(model, ignore="loss/*") as ctx:
        with pytest.raises(RuntimeError, match=r"DataParallel the parts of 'h'.*order"):
            replicate(model)(batch())
        assert not ctx.get_outputs()
    model = Stack()
    with tx.ExtraContext(model), pytest.raises(RuntimeError, match=r"'aux'.*state the op"):
        replicate(model)(batch())
