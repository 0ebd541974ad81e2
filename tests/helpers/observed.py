"""Layers whose outputs are hard to observe, and twins that keep them with `retain_grad`."""

import copy
import functools

import torch
from torch import nn
from torch.utils import checkpoint as checkpoints

import torchextractx as tx
from tests.models import WIDTH, close, gradients


class Inner(nn.Module):
    """The observed module. `make(self, x)` gives its output."""

    def __init__(self, make):
        super().__init__()
        self.linear, self.make = nn.Linear(WIDTH, WIDTH), make

    def forward(self, x):
        return self.make(self, x)


class Outer(nn.Module):
    """`use(output, x, relu)` goes on from the output. Only the twin's `relu` is out of place."""

    in_place, checkpoint = True, None

    def __init__(self, make, use):
        super().__init__()
        self.inner, self.use = Inner(make), use

    def body(self, x):
        x = x.sin()
        return self.use(self.inner(x), x, torch.relu_ if self.in_place else torch.relu)

    def forward(self, x):
        return self.body(x) if self.checkpoint is None else self.checkpoint(self.body, x)


def router(self, x):
    logits = self.linear(x)
    return logits, logits.softmax(-1)


def halves(self, x):
    h = self.linear(x).tanh()
    return h[..., :3], h[..., 3:]


def used_view(self, x):
    view = self.linear(x).tanh().transpose(0, 1)
    return view, view.exp()


# Each is how the module makes its output, and how its parent uses that. The tensor comes first.
LAYOUTS = {
    "plain": (lambda self, x: self.linear(x).tanh(), lambda y, x, relu: x + y),
    "used only inside": (router, lambda y, x, relu: x * y[1]),
    "used inside and outside": (router, lambda y, x, relu: y[0] * y[1]),
    "changed in place": (lambda self, x: 2 * self.linear(x), lambda y, x, relu: relu(y)),
    "a view changed in place": (lambda self, x: self.linear(x), lambda y, x, relu: y * 2 + relu(y)),
    "a slice changed in place": (
        lambda self, x: (2 * self.linear(x))[..., 1:4],
        lambda y, x, relu: x * relu(y).sum(-1, keepdim=True),
    ),
    "a view of the input": (
        lambda self, x: x.transpose(0, 1),
        lambda y, x, relu: x * y.sum(0).sum(0),
    ),
    "two views of one base": (halves, lambda y, x, relu: torch.cat([y[1].sin(), y[0].exp()], -1)),
    "a view used inside": (used_view, lambda y, x, relu: (y[0] * y[1]).transpose(0, 1)),
    "a constant gradient": (lambda self, x: self.linear(x), lambda y, x, relu: x * y.sign()),
}


def selective(function, *args):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor, torch.ops.aten.sum.default]
    contexts = functools.partial(checkpoints.create_selective_checkpoint_contexts, saved)
    return checkpoints.checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "none": None,
    "non-reentrant": functools.partial(checkpoints.checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoints.checkpoint, use_reentrant=True),
    "selective": selective,
}


def sequences(rows=2):
    """Three axes, on which a `Linear` returns a view."""
    return torch.randn(rows, 3, WIDTH, requires_grad=True)


def layers(layout, checkpoint="none", depth=2):
    """A model, and a twin that has no checkpoints and changes nothing in place."""
    model = nn.Sequential(*[Outer(*LAYOUTS[layout]) for _ in range(depth)])
    twin = copy.deepcopy(model)
    for ours, theirs in zip(model, twin, strict=True):
        ours.checkpoint, theirs.in_place = CHECKPOINTS[checkpoint], False
    return model, twin


def retained(model, paths, pick=lambda output: output[0] if type(output) is tuple else output):
    """Plain hooks. Each path's list gets its outputs, whose `.grad` backward will fill."""
    seen = {path: [] for path in paths}

    def keep(path, module, args, output):
        seen[path].append(pick(output))
        seen[path][-1].retain_grad()

    for path in paths:
        model.get_submodule(path).register_forward_hook(functools.partial(keep, path))
    return seen


def filled(model):
    """A compiled backward gives zeros where an eager one gives None."""
    pairs = zip(model.parameters(), gradients(model), strict=True)
    return [torch.zeros_like(parameter) if found is None else found for parameter, found in pairs]


def check_tapped_gradients(model, twin, call=None, backward=torch.Tensor.backward):
    """Each `Inner` must be tapped with `gradients="h"`."""
    twin, x = copy.deepcopy(twin), sequences()
    seen = retained(twin, [f"{index}.inner" for index in range(len(twin))])
    twin(x).square().sum().backward()
    model.zero_grad()
    with tx.ExtraContext(model) as ctx:
        backward((call or model)(x).square().sum())
        found = ctx.get_gradients(by_module=True)
    close(found, {f"{path}/h": [y.grad for y in outputs] for path, outputs in seen.items()})
    close(filled(model), filled(twin))


def tensor_parallel(**options):
    """A model whose layers return DTensors, and its twin in one process."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    twin = nn.Sequential(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, WIDTH))
    plan = {"0": parallel.ColwiseParallel(**options), "2": parallel.RowwiseParallel()}
    mesh = init_device_mesh("cpu", (2,))
    return parallel.parallelize_module(copy.deepcopy(twin), mesh, plan), twin


def dtensor_gradients(rank, backend=None):
    (model, twin), x = tensor_parallel(), sequences()
    seen = retained(twin, ["0", "2"])
    twin(x).square().sum().backward()
    call = model if backend is None else torch.compile(model, backend=backend, fullgraph=True)
    with tx.tap(model, nn.Linear, gradients="h"), tx.ExtraContext(model) as ctx:
        call(x).square().sum().backward()
        found = ctx.get_gradients()["h"]
        assert ctx.summary().count("gradient") == 2
    close([gradient.full_tensor() for gradient in found], [y.grad for (y,) in seen.values()])
    assert found[0].placements[0].is_shard(2)
