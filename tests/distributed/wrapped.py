"""Training under DDP and FSDP2, against a single-process twin that sees every rank's batch."""

import contextlib
import itertools

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchextractx as tx
from tests.helpers.ranks import WORLD
from tests.models import WIDTH, Layer, Stack, batch, close, with_twin


class Penalised(Layer):
    """Its loss adds a weight penalty to the term of a parameter that nothing else uses."""

    def terms(self, x):
        y, aux, size = super().terms(x)
        return y, aux + 0.1 * self.mix.weight.float().square().sum(), size


class Net(Stack):
    """The root has parameters and a loss of its own."""

    def __init__(self, head):
        super().__init__(2, Penalised)
        self.head = nn.Linear(WIDTH, WIDTH) if head else nn.Tanh()
        self.judge = nn.Linear(WIDTH, 1)

    def terms(self, x):
        hidden, aux, size = super().terms(x)
        return self.head(hidden), aux + self.judge(hidden).square().mean(), size

    def forward(self, x):
        hidden = super().forward(x)
        y = self.head(hidden)
        tx.add_loss(self, "aux", self.judge(hidden).square().mean())
        return y


DDP_OPTIONS = {
    "ddp": {},
    "ddp find_unused": {"find_unused_parameters": True},
    "ddp static_graph": {"static_graph": True},
    "ddp no_sync": {"find_unused_parameters": True},
}
FSDP_SETTINGS = ["fsdp", "fsdp no reshard", "fsdp bf16", "fsdp checkpoint", "fsdp grouped"]
OBJECTIVES = ["joint", "after the block", "losses alone", "separate backward"]


def shard(model, setting):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": init_device_mesh("cpu", (WORLD,))}
    options["reshard_after_forward"] = setting != "fsdp no reshard"
    if setting == "fsdp bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if setting == "fsdp checkpoint":
        model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    for unit in [list(model.layers)] if setting == "fsdp grouped" else model.layers:
        fully_shard(unit, **options)
    return fully_shard(model, **options)


def full_gradient(parameter):
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def train(rank, setting, objective, compiled=None, backend="aot_eager", inner_context=False):
    # Plain DDP requires that each backward reach every parameter.
    model, twin = with_twin(Net(head=setting != "ddp" or objective in OBJECTIVES[:2]))
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    if compiled:
        torch._dynamo.reset()
    for module in {"blocks": model.layers, "inside": [model]}.get(compiled, ()):
        module.compile(backend=counting, fullgraph=compiled == "blocks" or setting in DDP_OPTIONS)
    if setting in DDP_OPTIONS:
        wrapped = DistributedDataParallel(model, **DDP_OPTIONS[setting])
    else:
        wrapped = shard(model, setting)
    call = torch.compile(wrapped, backend=counting) if compiled == "whole" else wrapped
    passes = 2 if setting == "ddp no_sync" else 1
    counts = []
    for _ in range(3):
        model.zero_grad()
        twin.zero_grad()
        inputs = [[batch() for _ in range(WORLD)] for _ in range(passes)]
        for x in itertools.chain(*inputs):
            y, aux, _ = twin.terms(x)
            ((aux if objective == "losses alone" else y.mean() + aux) / WORLD).backward()
        for index, batches in enumerate(inputs):
            with wrapped.no_sync() if index + 1 < passes else contextlib.nullcontext():
                step(model if inner_context else call, call, batches[rank], objective)
        tolerance = {"rtol": 0.1, "atol": 0.03} if setting == "fsdp bf16" else {}
        close(*(list(map(full_gradient, m.parameters())) for m in (model, twin)), **tolerance)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] and bool(counts[0]) == bool(compiled), counts
    assert "_post_forward" not in vars(wrapped)
    assert not any("Relay" in repr(module._forward_hooks) for module in model.modules())


def step(root, call, x, objective):
    with tx.ExtraContext(root) as ctx:
        main, aux = call(x).float().mean(), ctx.total_loss()
        keys = list(ctx.get_losses(by_module=True))
        assert keys == ["layers.0/aux", "layers.1/aux", "aux"], keys
        if objective == "separate backward":
            aux.backward(retain_graph=True)
            main.backward()
        elif objective != "after the block":
            (aux if objective == "losses alone" else main + aux).backward()
        assert len(ctx.losses["aux"]) == 3
    if objective == "after the block":
        (main + aux).backward()
