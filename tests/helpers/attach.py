"""Models and checks for taps, injection and layer logging."""

import collections
import copy
import dataclasses
import pickle

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import Script, batch, close, gradients, with_twin


def energy(module, args, output):
    return output.square().mean()


class Block(nn.Module):
    """Knows nothing of the package."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, x, *, gain=1.0):
        return x + gain * self.inner(x).tanh()


def foreign_model(depth=2):
    return nn.Sequential(*[Block() for _ in range(depth)])


def check_tapped_step(model, twin, call, tapped=None, backward_inside=True):
    """`energy` must be tapped as "e" onto `inner` of the blocks with these indices."""
    x = hidden = batch(requires_grad=True)
    expected = {}
    for index, block in enumerate(twin):
        if tapped is None or index in tapped:
            expected[f"{index}.inner/e"] = block.inner(hidden).square().mean()
        hidden = block(hidden)
    (hidden.mean() + sum(expected.values())).backward()
    with tx.ExtraContext(model) as ctx:
        total = call(x).mean() + ctx.total_loss()
        if backward_inside:
            total.backward()
        close(ctx.get_losses(by_module=True), expected)
    if not backward_inside:
        total.backward()
    close(gradients(model), gradients(twin))


def check_injected_step(model, twin, call=None, weight=0.5, factor=1.0, backward_inside=True):
    x = batch(requires_grad=True)
    y, aux, size = twin.terms(x)
    (factor * (y.mean() + weight * aux)).backward()
    with tx.ExtraContext(model) as ctx:
        total = (model if call is None else call)(x).mean() + ctx.total_loss()
        total = total if factor == 1 else factor * total
        if backward_inside:
            total.backward()
        close((ctx.get_losses(), ctx.get_metrics()), ({"aux": aux}, {"size": size}))
        assert not ctx.total_loss().requires_grad
    if not backward_inside:
        total.backward()
    close(gradients(model), gradients(twin))


class Logs(nn.Module, tx.LoggingMixin):
    def forward(self, x):
        self.log(x=x, scale=2)
        return x.sin()


def hooked(model, paths, hook=None):
    """Plain hooks. The list gets each output, after `hook` has changed it."""
    seen = []

    def keep(module, args, output):
        seen.append(output if hook is None else hook(module, args, output))
        return seen[-1]

    for path in paths:
        model.get_submodule(path).register_forward_hook(keep)
    return seen


def tapped_and_hooked(model, paths):
    """The model with `energy` tapped as "e", a twin without, and the tap's handle."""
    twin = copy.deepcopy(model)
    return model, twin, tx.tap(model, paths, losses={"e": energy})


def check_against_hooks(model, twin, paths, call=None, **tolerances):
    """`energy` must be tapped as "e" at `paths`. `call(model)` gives a tensor."""
    x = batch(requires_grad=True)
    call = call or (lambda net: net(x))
    model.zero_grad()
    twin.zero_grad()
    terms = []
    hooks = [
        twin.get_submodule(path).register_forward_hook(lambda *seen: terms.append(energy(*seen)))
        for path in paths
    ]
    (call(twin).mean() + sum(terms)).backward()
    for hook in hooks:
        hook.remove()
    with tx.ExtraContext(model) as ctx:
        total = call(model).mean() + ctx.total_loss()
        close(ctx.losses["e"], terms, **tolerances)
        assert set(ctx.get_losses(by_module=True)) == {f"{path}/e".lstrip("/") for path in paths}
    total.backward()
    close(gradients(model), gradients(twin), **tolerances)


def state_of(model):
    """All that a tap could leave behind, with the contents of the hook dictionaries."""
    return [
        {name: list(value) if isinstance(value, dict) else value for name, value in items}
        for items in (vars(module).items() for module in model.modules())
    ]


def is_untouched(model):
    return b"torchextractx" not in pickle.dumps(model)


class Checkpointed(nn.Sequential):
    """Runs each block in a checkpoint, unless `reentrant` is None."""

    reentrant = None

    def forward(self, x):
        for block in self:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def checkpointed_model(reentrant, depth=2):
    """A model and its twin, which has no checkpoints."""
    model, twin = with_twin(Checkpointed(*foreign_model(depth)))
    model.reentrant = reentrant
    return model, twin


def inner_paths(model):
    return [f"{index}.inner" for index in range(len(model))]


def steer(module, args, output):
    return output * tx.get_context(module)["direction"]


def tap_everything(model):
    """Each argument of `tap` at once, for `check_everything`."""
    return tx.tap(
        model,
        "*.inner",
        steer,
        before=lambda module, args: args[0].sin(),
        losses={"e": energy},
        outputs="h",
        gradients="h",
        op="cat",
    )


def check_everything(model, twin, call, rows=4):
    x, direction = batch(rows, requires_grad=True), torch.randn(6, requires_grad=True)
    twin, theirs = copy.deepcopy(twin), direction.detach().requires_grad_()
    seen = hooked(twin, inner_paths(twin), lambda module, args, output: output * theirs)
    for block in twin:
        block.inner.register_forward_pre_hook(lambda module, args: args[0].sin())
    total = twin(x).mean() + sum(h.square().mean() for h in seen) + torch.cat(seen).cos().mean()
    at_activations = torch.autograd.grad(total, seen, retain_graph=True)
    total.backward()
    model.zero_grad()
    with tx.ExtraContext(model) as ctx:
        ctx["direction"] = direction
        (call(x).mean() + ctx.total_loss() + ctx.get_outputs()["h"].cos().mean()).backward()
        close(ctx.get_outputs()["h"], torch.cat(seen))
        close(ctx.get_gradients(), {"h": list(at_activations)})
    close((direction.grad, gradients(model)), (theirs.grad, gradients(twin)))


@dataclasses.dataclass(frozen=True)
class Record:
    label: str
    first: torch.Tensor
    again: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", 2 * self.first.detach())


Pair = collections.namedtuple("Pair", ["first", "again"])

# Each is how to pack a tensor twice, and how to get both back.
CONTAINERS = {
    "tuple": (lambda y: (None, y, [y]), lambda out: (out[1], out[2][0])),
    "namedtuple": (lambda y: Pair(y, y), lambda out: (out.first, out.again)),
    "dict": (lambda y: {"n": 1, "a": y, "b": y}, lambda out: (out["a"], out["b"])),
    "dataclass": (lambda y: Record("r", y, y), lambda out: (out.first, out.again)),
}


def check_container(pack, unpack, prepare=lambda model: model):
    def body(self, x):
        first, again = unpack(self.packer(x))
        return first.sin() + again.square()

    model, x = Script(body, packer=Script(lambda self, x: pack(x.cos()))), batch(requires_grad=True)
    call = prepare(model)
    with tx.tap(model, "packer", outputs="h", gradients="h"), tx.ExtraContext(model) as ctx:
        call(x).sum().backward()
        close(ctx.get_outputs()["h"], x.cos()[None])
        close(ctx.get_gradients()["h"], [x.cos().cos() + 2 * x.cos()])
    close(prepare(tx.extract(model, "packer"))(x), {"packer": x.cos()})


def check_features(call, twin, paths, rows=4):
    """`call` must be an extractor of `paths`, or wrap one. Return the twin's gradients."""
    x, twin = batch(rows, requires_grad=True), copy.deepcopy(twin)
    seen = hooked(twin, paths)
    twin(x)
    sum(h.sin().sum() for h in seen).backward()
    features = call(x)
    close(features, dict(zip(paths, seen, strict=True)))
    sum(h.sin().sum() for h in features.values()).backward()
    return gradients(twin)
