"""Observers change nothing, miss nothing, and blame the right layer."""

import copy
import dataclasses
import io
import math

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import check_row, sequences
from tests.helpers.random_models import by_plain_hooks, check_against, random_model, step
from tests.models import WIDTH, Script, batch, close, gradients
from torchextractx._attach import tap as installing
from torchextractx._torch import edges
from torchextractx.backward import CTX, BatchGrad, extend, extensions


def apply(function):
    return Script(lambda self, x: function(x))


def steep():
    """Finite, with a gradient of NaN."""
    return apply(lambda x: x + (x * 0).sqrt())


def monitored(model, x, backward=True, **options):
    with tx.monitor(model, **options), tx.ExtraContext(model) as ctx:
        y = model(x)
        if backward:
            y.sum().backward()
        return ctx.get_stats()


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.needs_torch(2, 2)
def test_random_models(seed):
    model, x = random_model(seed), sequences().double()
    plain, twin = copy.deepcopy(model), copy.deepcopy(model)
    seen, expected = by_plain_hooks(twin, x.detach().requires_grad_()), step(plain, x * 1)
    tx.monitor(model, inputs=True)
    tx.tap(model, "0", outputs="h")
    if seed % 2:
        tx.tap(model, "0", gradients="g")
    with tx.ExtraContext(model) as ctx:
        found = step(model, x * 1)
        check_against(ctx.get_stats(), seen)
    close([found, *gradients(model)], [expected, *gradients(plain)], rtol=0, atol=0)


@pytest.mark.needs_torch(2, 2)
def test_the_module_gets_the_argument_itself_and_is_charged_with_its_own_uses():
    def body(self, x):
        assert x is given
        tx.add_loss(self, "pull", x.square().sum())
        return x.sin() * x

    model, given = Script(body), batch(requires_grad=True) * 1
    with tx.monitor(model, inputs=True), tx.ExtraContext(model) as ctx:
        (model(given).sum() + given.exp().sum() + ctx.total_loss()).backward()
        check_row(ctx.get_stats()["input.grad"], given.cos() * given + given.sin() + 2 * given)
    assert not given._backward_hooks and not vars(given)


@pytest.mark.needs_torch(2, 2)
def test_a_use_of_the_argument_that_cannot_be_followed_leaves_no_row():
    model = Script(lambda self, x: setattr(self, "kept", x.square().sum()) or x.sin())
    with tx.monitor(model, inputs=True), tx.ExtraContext(model) as ctx:
        with pytest.warns(UserWarning, match="no row 'input.grad'"):
            (model(batch(requires_grad=True)).sum() + model.kept).backward()
        assert "input.grad" not in ctx.get_stats()


@pytest.mark.parametrize("shape", [(4, WIDTH), (2, 2, WIDTH)])
@pytest.mark.parametrize("base_is_used", [False, True])
def test_a_view_that_is_changed_in_place_has_its_own_gradient_or_none(shape, base_is_used):
    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.Unflatten(-1, (2, 3))])
    with tx.tap(model, "1", gradients="g"), tx.ExtraContext(model) as ctx:
        h = model[0](torch.randn(shape))
        other = h.sum() if base_is_used else 0
        y = model[1](h).relu_()
        (other + y.sum()).backward()
        if base_is_used:
            with pytest.raises(RuntimeError, match="its base has other uses"):
                ctx.get_gradients()
        else:
            close(ctx.get_gradients()["g"], [(y > 0).float()])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_gradient_tap_keeps_aliases_and_attributes(requires_grad):
    model, h = nn.Identity(), batch(requires_grad=requires_grad) * 1
    h.unit = "m"
    with tx.tap(model, "", gradients="g"), tx.ExtraContext(model):
        assert model(h).zero_().unit == "m"
    assert not h.any()


def test_a_tensor_that_is_used_in_each_step_counts_once_in_each():
    model, features = nn.Identity(), batch(requires_grad=True).clone()
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        for _ in range(3):
            model(features).sum().backward()
        assert ctx.get_stats()["output.grad"].count == 3 * features.numel()
    assert not features._backward_hooks


@dataclasses.dataclass
class Node:
    value: torch.Tensor
    links: list


def test_each_tensor_of_an_output_is_named_by_its_place():
    def body(self, x):
        node = Node(x * 3, [])
        node.links += [node, {"z": x.cfloat()}]
        return x.argmax(), x * 2, x, node, node.value

    stats = monitored(Script(body), torch.ones(2), backward=False)
    found = {key: (row.count, row.absmax) for key, row in stats.items()}
    assert found == {"output": (2, 2), "output.3.value": (2, 3), "output.3.links.1.z": (4, 1)}


def test_two_tensors_never_share_a_key():
    with pytest.raises(ValueError, match="'output' would stand for two rows"):
        monitored(Script(lambda self, x: tx.add_stats(self, "output", x) or x * 2), batch(), False)


@pytest.mark.needs_torch(2, 8)
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_tensor_that_cannot_be_measured():
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for odd in (packed, torch.masked.masked_tensor(torch.ones(2), torch.ones(2).bool())):
        assert list(monitored(apply(lambda x, odd=odd: (odd, x * 2)), batch(), False)) == [
            "output.1"
        ]
        with pytest.raises(TypeError, match="in the module Tanh"):
            tx.add_stats(nn.Tanh(), "odd", odd)


def test_the_first_nan_goes_by_time_over_several_steps():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), steep(), nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        for _ in range(2):
            model(batch()).sum().backward()
            optimizer.step()
            first = ctx.get_stats(parameters=True).first_nonfinite()
            assert first.key == "1/output.grad" and "backward of '2'" in first.advice


@pytest.mark.parametrize(
    ("middle", "last", "key"),
    [
        (lambda x: x.relu().log(), apply(lambda x: x - x.mean()), "0/output"),
        (lambda x: x.masked_fill(torch.arange(WIDTH) > 2, -math.inf), nn.Softmax(-1), None),
        (lambda x: (-x.abs() * 3e4).half().mul(4), nn.Identity(), "0/output"),
    ],
    ids=["leads to a NaN", "a mask", "an overflow"],
)
def test_minus_infinity(middle, last, key):
    first = monitored(nn.Sequential(apply(middle), nn.Identity(), last), batch(), False)
    assert getattr(first.first_nonfinite(), "key", None) == key


@pytest.mark.needs_torch(2, 4)
def test_a_history_loads_plainly_and_names_stay_on_one_line():
    stats = monitored(Script(lambda self, x: tx.add_stats(self, "a\n$_$", x)), batch(), False)
    torch.save({0: stats}, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {0: stats}
    assert len(repr(stats).splitlines()) == 2
    pytest.importorskip("matplotlib")
    tx.plot_stats({0: stats}).savefig(io.BytesIO())


def test_an_interrupt_leaves_nothing_attached(monkeypatch):
    def add_tap(root, path, tap, original=installing.add_tap):
        if path == "1":
            raise KeyboardInterrupt
        original(root, path, tap)

    monkeypatch.setattr(installing, "add_tap", add_tap)
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    with pytest.raises(KeyboardInterrupt):
        tx.monitor(model)
    assert not tx.taps(model) and not any("forward" in vars(m) for m in model.modules())


def test_a_hook_that_only_ran_outside_a_context_is_reported():
    model = nn.Sequential(nn.Tanh())
    handle = tx.tap(model, "0", lambda module, args, y: 2 * y)
    model(batch())
    with pytest.warns(UserWarning, match="never ran while a context was open"):
        handle.remove()


@pytest.mark.parametrize("middle", [nn.Tanh, nn.PReLU])
def test_per_sample_gradients_in_the_same_step(middle):
    model, x = nn.Sequential(nn.Linear(WIDTH, 4), middle(), nn.Linear(4, 2)), batch()
    hidden = model[:2](x)
    losses = model[2](hidden).square().sum(1)
    (at_hidden,) = torch.autograd.grad(losses.sum(), hidden, retain_graph=True)
    rows = [torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0] for loss in losses]
    with tx.monitor(extend(model)), tx.ExtraContext(model) as ctx, extensions(BatchGrad()):
        model(x).square().sum().backward()
        check_row(ctx.get_stats()["1/output.grad"], at_hidden)
    close(model[0].weight.grad_batch, torch.stack(rows))
    CTX.remove_hooks()


def test_no_node_passes_for_one_that_has_been_freed():
    leaf = torch.ones(2, requires_grad=True)
    identities = {edges.user_of(leaf.sin().grad_fn).identity for _ in range(50)}
    assert len(identities) == 50
