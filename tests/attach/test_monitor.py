"""`monitor`, against plain hooks with `retain_grad`."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.observed import (
    LAYOUTS,
    Inner,
    check_input_rows,
    check_monitored,
    check_row,
    check_rows,
    kinds_of_checkpoint,
    layers,
    monitored_on_ranks,
    retained,
    sequences,
)
from tests.models import Script, batch, collect_garbage, needs_torchscript


@pytest.mark.parametrize("kind", kinds_of_checkpoint())
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout, kind):
    if kind == "selective" and "in place" in layout:
        pytest.skip("torch refuses a change to a tensor that a selective checkpoint has saved")
    model, twin = layers(layout, kind)
    tx.monitor(model, Inner)
    check_monitored(model, twin, exact="in place" not in layout)


@pytest.mark.needs_torch(2, 2)
def test_an_inputs_gradient_is_only_the_modules_part():
    check_input_rows()


@pytest.mark.needs_torch(2, 6)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "tensor"])
def test_two_ranks(ranks, wrapper):
    ranks(monitored_on_ranks, wrapper)


def faults_on_ranks(rank):
    model = nn.Sequential(*[nn.Identity() for _ in range(3)])
    with tx.monitor(model, "?"), tx.ExtraContext(model) as ctx:
        assert not ctx.get_stats(sync=True)
        for index, layer in enumerate(model):
            layer(torch.tensor(math.nan if index >= 2 - rank else 1.0))
        if rank == 0:
            tx.add_stats(model, "alone", torch.ones(5))
        stats, own = ctx.get_stats(sync=True), ctx.get_stats().first_nonfinite()
    assert (stats.first_nonfinite().key, stats.first_nonfinite().rank) == ("1/output", 1)
    assert (own.key, own.rank) == (f"{2 - rank}/output", rank)
    assert (stats["alone"].count, stats["2/output"].nonfinite) == (5, 2)


def test_the_earliest_fault_of_any_rank(ranks):
    ranks(faults_on_ranks)


def pipeline_stages(rank):
    from torch.distributed import pipelining

    model, twin = layers("plain")
    seen, x = retained(twin[rank], ["inner"]), sequences(4)
    for part in x.chunk(2):
        twin(part).square().sum().backward()
    tx.monitor(model[rank], "inner")
    stage = pipelining.PipelineStage(model[rank], rank, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda y, target: y.square().sum())
    for _ in range(2):  # the first step runs an extra forward
        with tx.ExtraContext(model[rank]) as ctx:
            schedule.step(x) if rank == 0 else schedule.step(target=x)
            check_rows(ctx.get_stats(), seen)


@pytest.mark.needs_torch(2, 11)
def test_each_stage_of_a_pipeline(ranks):
    ranks(pipeline_stages)


def test_what_is_passed_over_or_counted_once():
    def body(self, x):
        return {"ids": self.ids(x), "pair": (None, 2 * x)}

    model = Script(body, ids=Script(lambda self, x: x.argmax()), idle=nn.ReLU())
    with tx.monitor(model), tx.monitor(model, ""), tx.ExtraContext(model) as ctx:
        model(x := batch())
        stats = ctx.get_stats()
    assert list(stats) == ["output"]
    check_row(stats["output"], 2 * x)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_default_passes_over_torchscript():
    model = nn.Sequential(torch.jit.script(nn.ReLU()), nn.Tanh())
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        model(batch())
        assert list(ctx.get_stats()) == ["1/output", "output"]


class Root(nn.Module):
    def forward(self, x):
        return x + (0.0 * x).sqrt()


@pytest.mark.parametrize("kind", [None, True, False])
@pytest.mark.needs_torch(2, 2)
def test_the_order_of_faults(kind):
    def first(inputs=False, **options):
        with tx.monitor(model, inputs=inputs), tx.ExtraContext(model) as ctx:
            x = batch(requires_grad=True)
            y = model(x) if kind is None else checkpoint(model, x, use_reentrant=kind)
            y.sum().backward()
            return ctx.get_stats(**options).first_nonfinite().key

    twice = nn.Sequential(nn.Linear(6, 6))
    model = nn.Sequential(twice, nn.Tanh(), Root(), nn.Linear(6, 6), twice)
    assert first() == first(parameters=True) == "1/output.grad"
    assert first(inputs=True) == "2/input.grad"
    model[3].bias.data[0] = math.inf
    assert (first(), first(parameters=True)) == ("3/output", "3/bias")


def test_a_mask_is_counted_but_not_blamed():
    model = nn.Sequential(nn.Threshold(0, -math.inf), nn.Sigmoid())
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        model(torch.tensor([-1.0, 1.0], requires_grad=True)).sum().backward()
        stats = ctx.get_stats()
    assert stats["0/output"].nonfinite == 1 and stats.first_nonfinite() is None


def test_it_keeps_no_activation_and_leaves_a_frozen_layer_frozen():
    model, alive = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6)), []

    def note(module, args, output):
        assert output.requires_grad == (module is model[1])
        alive.append(weakref.ref(output._base if output._base is not None else output))

    for layer in model:
        layer.register_forward_hook(note)
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        loss = model(sequences().detach()).sum()
        assert alive[1]() is None
        loss.backward()
        collect_garbage()
        assert alive[0]() is None
        assert [key for key in ctx.get_stats() if "grad" in key] == ["1/output.grad", "output.grad"]


def test_pauses_ignore_and_clear():
    model, x = nn.Sequential(nn.Linear(6, 6)), batch(requires_grad=True)
    tx.monitor(model, "0", inputs=True)
    with tx.ExtraContext(model, ignore="stats/input") as ctx:
        before = checkpoint(model, x, use_reentrant=True)
        ctx.clear()
        with ctx.paused():
            paused = model(x)
        (before + paused + model(x)).sum().backward()
        stats = ctx.get_stats()
    assert {key: row.count for key, row in stats.items()} == {"0/output": 24, "0/output.grad": 24}


def test_a_copy_has_a_monitor_of_its_own_and_a_report_adds_nothing():
    model = nn.Sequential(nn.Linear(6, 6))
    with tx.monitor(model, "0"):
        copied = copy.deepcopy(model)
    with tx.ExtraContext(copied) as ctx:
        ctx.gradient_report(copied(batch()).sum())
        assert list(ctx.get_stats()) == ["0/output"]


def test_a_batched_backward_is_reported():
    model = nn.Linear(6, 2)
    with tx.monitor(model), tx.ExtraContext(model), pytest.warns(UserWarning, match="batched"):
        torch.autograd.functional.jacobian(model, torch.randn(6), vectorize=True)
