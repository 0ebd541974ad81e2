"""What only shows beside a second device. These run under `--device`."""

import copy
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.observed import check_row
from tests.models import Script, Stack, batch, close, gradients, with_twin

pytestmark = pytest.mark.places_tensors


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.getoption("--device") or pytest.skip("needs --device")


@pytest.fixture
def rules(device, monkeypatch):
    """The simulated device without float64, and with a fresh list of waits."""
    if device != "sim":
        pytest.skip("needs --device sim")
    from tests.helpers.second_device import rules

    monkeypatch.setattr(rules, "float64", False)
    monkeypatch.setattr(rules, "waits", [])
    return rules


def test_a_shared_tensor_leaves_a_reentrant_checkpoint_for_another_device(device):
    def share(self, x):
        h = self.linear(x).tanh()
        tx.get_context(self)["h"] = h
        return 2 * h

    model, twin = with_twin(Script(share, linear=nn.Linear(6, 6)))
    x = batch(requires_grad=True)
    h = twin.linear(x).tanh()
    (2 * h.sum() + h.square().sum()).backward()
    with tx.ExtraContext(model) as ctx:
        y = checkpoint(model, x, use_reentrant=True)
        far = ctx["h"].to(device)
        far.register_hook(lambda gradient: time.sleep(0.05))  # the device's thread loses the race
        (y.sum() + far.square().sum().cpu()).backward()
    close(gradients(model), gradients(twin))

    threads, leaf = [], torch.ones(1, device=device, requires_grad=True)
    leaf.register_hook(lambda gradient: threads.append(threading.current_thread()))
    leaf.sin().backward()
    assert threads != [threading.current_thread()]  # after the block, as it was before


def test_a_warning_from_the_devices_thread_points_to_the_call_of_backward(device):
    model = nn.Identity()
    with tx.monitor(model), tx.ExtraContext(model):
        y = model(x := torch.ones(2, device=device, requires_grad=True) * 1)
        with pytest.warns(UserWarning, match="batched backward") as caught:
            torch.autograd.grad(y, x, torch.eye(2, device=device), is_grads_batched=True)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("terms", [3, 200])
def test_an_integer_mean_is_exact_without_float64(rules, terms):
    with tx.ExtraContext(nn.Identity()) as ctx:
        for _ in range(terms):
            ctx.add_metric("n[int]", torch.tensor(2**24 + 1).to("sim"))
        assert ctx.get_metrics()["n"].item() == 2**24 + 1
        ctx.add_metric("weighted[int]", torch.tensor(2**24 + 1).to("sim"), weight=2)
        with pytest.raises(ValueError, match="too large to be exact"):
            ctx.get_metrics()


def test_a_long_block_needs_no_float64_and_never_waits(rules):
    model, twin = with_twin(Stack())
    inputs, model = [batch() for _ in range(70)], model.to("sim")
    moved = [x.to("sim") for x in inputs]
    rules.waits.clear()
    with tx.monitor(model, "layers.1"), tx.ExtraContext(model) as ctx:
        for x in moved:
            (model(x).sum() + ctx.pop_loss()).backward()
            for value in (x.mean(), 1e9):  # the number is kept as float64, on the CPU
                ctx.add_metric("mixed", value, weight=2.0)
        metrics = ctx.get_metrics()
        assert rules.waits == []
        stats = ctx.get_stats()
    outputs, _, sizes = zip(*map(twin.terms, inputs), strict=True)
    close([metrics["size"].item(), metrics["mixed"].item()], [sum(sizes).item() / 70, 5e8])
    check_row(stats["layers.1/output"], *outputs)


@pytest.mark.needs_torch(2, 11)
def test_compare_with_the_cpu(device):
    """On CUDA the convolution runs in TF32, as torch has it by default."""
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2))
    other, x = copy.deepcopy(model).to(device), torch.randn(4, 16, 8, 8)

    def compare():
        return tx.compare(model, other, lambda m: m(x), lambda m: m(x.to(device)))

    compare().assert_close()
    other[2].eps = 0.1
    assert {row.module for row in compare().differences} == {"2"}


@pytest.mark.parametrize(
    "others", [[2.0**30], [2.0, 1e-60], [3], [torch.ones((), dtype=torch.half)]]
)
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_the_shortcut_reads_what_the_long_way_does_without_float64(rules, others, op):
    with tx.ExtraContext(nn.Identity()) as ctx:
        for value in [torch.ones(()).to("sim"), *others]:
            ctx.add_metric("m", value, op)
        short, long = ctx.get_metrics()["m"], ctx.get_metrics(by_module=True)["m"]
    expected = (1 + sum(map(float, others))) / (1 if op == "sum" else 1 + len(others))
    assert short.item() == long.item() == pytest.approx(expected)
