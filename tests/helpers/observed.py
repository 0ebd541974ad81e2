"""Layers whose outputs are hard to observe, and twins that keep them with `retain_grad`."""

import copy
import functools

import pytest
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


def kinds_of_checkpoint():
    marks = {"selective": [pytest.mark.needs_torch(2, 5)]}
    return [pytest.param(kind, marks=marks.get(kind, [])) for kind in CHECKPOINTS]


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


def check_row(row, *tensors):
    """`row` must describe the elements of all `tensors` to three digits."""
    every = torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])
    finite = every[every.isfinite()]
    assert (row.count, row.nonfinite) == (len(every), len(every) - len(finite))
    square = finite.square().mean()
    expected = {
        "zeros": (every == 0).double().mean(),
        "rms": square.sqrt(),
        "absmax": finite.abs().max(),
        "kurtosis": finite.pow(4).mean() / square**2,
    }
    found = {field: getattr(row, field) for field in expected}
    expected = {field: value.item() for field, value in expected.items()}
    assert found == pytest.approx(expected, rel=1e-3, abs=0, nan_ok=True)
    assert row.mean == pytest.approx(finite.mean().item(), abs=1e-3 * expected["rms"])


def check_rows(stats, seen, name="output"):
    """`seen` is what `retained` returned, after backward."""
    first = {key for key in stats if "output.1" not in key}
    assert first == {f"{path}/{name}{end}" for path in seen for end in ("", ".grad")}
    for path, outputs in seen.items():
        check_row(stats[f"{path}/{name}"], *outputs)
        check_row(stats[f"{path}/{name}.grad"], *[output.grad for output in outputs])


def check_monitored(model, twin, call=None, backward=torch.Tensor.backward, exact=False):
    """Each `Inner` must be monitored. The step has two batches, as under accumulation."""
    twin, inputs = copy.deepcopy(twin), [sequences(), 3 * sequences()]
    seen = retained(twin, [f"{index}.inner" for index in range(len(twin))])
    model.zero_grad()
    with tx.ExtraContext(model) as ctx:
        for x in inputs:
            twin(x.detach().requires_grad_()).square().sum().backward()
            backward((call or model)(x.detach().requires_grad_()).square().sum())
        check_rows(ctx.get_stats(), seen)
    close(filled(model), filled(twin), **({"rtol": 0, "atol": 0} if exact else {}))


class Residual(nn.Module):
    """Gives its input to a branch that does not save it, and then changes that input in place."""

    def __init__(self):
        super().__init__()
        self.first, self.branch = nn.Linear(WIDTH, WIDTH), nn.Tanh()

    def forward(self, x):
        h = 2 * self.first(x)
        h += self.branch(input=h)
        return h


def check_input_rows(prepare=lambda model: model):
    model, x = nn.Sequential(Residual(), nn.ReLU(inplace=True)), sequences()
    h = 2 * model[0].first(x)
    branched = h.clone()
    summed = h + branched.tanh()
    expected = torch.autograd.grad(summed.relu().square().sum(), [x, branched, summed])
    with tx.monitor(model, ["0", "0.branch", "1"], inputs=True), tx.ExtraContext(model) as ctx:
        prepare(model)(x).square().sum().backward()
        stats = ctx.get_stats()
    for path, value, gradient in zip(["0", "0.branch", "1"], [x, h, summed], expected, strict=True):
        check_row(stats[f"{path}/input"], value)
        check_row(stats[f"{path}/input.grad"], gradient)


def monitored_on_ranks(rank, wrapper, backend=None):
    """Rank 1 has larger inputs. Under tensor parallelism both have the same batch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, twin = tensor_parallel(use_local_output=False)
    inputs = [sequences()] if wrapper == "tensor" else [sequences(), 100 * sequences(3).detach()]
    model = model if wrapper == "tensor" else copy.deepcopy(twin)
    seen = retained(twin, ["0", "1", "2"])
    for x in inputs:
        twin(x).square().sum().backward()
    tx.monitor(model, "?")
    if backend is not None:
        # Torch 2.11 cannot take a DTensor of dynamic shape as a graph's input.
        dynamic = False if wrapper == "tensor" and torch.__version__ < "2.12" else None
        model.compile(backend=backend, fullgraph=wrapper != "fsdp", dynamic=dynamic)
    if wrapper == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    elif wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    with tx.ExtraContext(model) as ctx:
        model(inputs[rank % len(inputs)]).square().sum().backward()
        check_rows(ctx.get_stats(sync=True), seen)
        stats = ctx.get_stats(sync=True, parameters=True)
    copies = 2 if wrapper == "ddp" else 1  # only a DTensor says that two ranks hold one element
    check_row(stats["0/weight"], *[twin[0].weight] * copies)
    check_row(stats["2/bias"], *[twin[2].bias] * copies)
    check_row(stats["2/weight.grad"], *[twin[2].weight.grad / len(inputs)] * copies)
