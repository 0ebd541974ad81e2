"""A row of statistics, against the same fields computed in float64."""

import gc
import math
import pickle
import random
import sys
import tracemalloc

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import check_row
from torchextractx._terms import moments


def stats_of(*tensors, **options):
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        for tensor in tensors:
            tx.add_stats(model, "x", tensor)
        return ctx.get_stats(**options)


@pytest.fixture(params=["in pieces", "fused", "without float64"])
def arithmetic(request, monkeypatch):
    monkeypatch.setattr(moments, "_CPU_PIECE", 50)
    if request.param != "in pieces":
        monkeypatch.setattr("torchextractx._modes.observing.measure", moments.measure_fused)
    if request.param == "without float64":
        monkeypatch.setattr(moments, "widest_float", lambda device: torch.float32)
        monkeypatch.setattr(moments, "_EXACT", 16)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_read_as_one_tensor(arithmetic, seed):
    rng, tensors = random.Random(seed), []
    size = 10.0 ** rng.choice([-30, -12, 0, 12, 28])
    for _ in range(rng.choice([1, 3, 70])):
        x = size * rng.choice([1, 30]) * (torch.randn(rng.randint(1, 9), 3, 7) + rng.choice([0, 2]))
        x[torch.rand(x.shape) < 0.2] = rng.choice([0, 0, math.nan, math.inf, -math.inf])
        x = x.to(rng.choice([torch.float32, torch.bfloat16, torch.float64]))
        tensors.append(rng.choice([x, x.transpose(0, 2), x[:, :1].expand(-1, 20, -1), x[0, 0, 0]]))
    check_row(stats_of(*tensors)["x"], *tensors)


@pytest.mark.parametrize("size", [1e-6, 1e4])
def test_float16_keeps_three_digits(arithmetic, size):
    x = (size * torch.randn(500)).half()
    check_row(stats_of(x)["x"], x)


def test_counts_are_exact_beyond_float32():
    row = stats_of(torch.tensor(math.nan).expand(2**24 + 1), torch.zeros(2))["x"]
    assert (row.count, row.nonfinite) == (2**24 + 3, 2**24 + 1) and type(row.count) is int


def test_rows_without_finite_or_any_elements(arithmetic):
    empty, x = torch.ones(0, 3), torch.randn(4)
    check_row(stats_of(empty, x, empty)["x"], x)
    for tensor in (empty, torch.full((2,), math.nan)):
        row = stats_of(tensor)["x"]
        assert row.count == row.nonfinite == tensor.numel()
        assert all(map(math.isnan, (row.mean, row.rms, row.absmax, row.kurtosis)))
    check_row(stats_of(torch.zeros(3))["x"], torch.zeros(3))


@pytest.mark.not_simulated("sparse tensors")
def test_a_sparse_gradient_and_shared_parameters():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 5, bias=False))
    model.append(nn.Embedding(5, 3))[2].weight = model[1].weight
    with tx.ExtraContext(model) as ctx:
        (8 * model[:2](torch.tensor([1, 1])).square().sum()).backward()
        stats = ctx.get_stats(parameters=True, scale=torch.tensor(8.0))
    assert list(stats) == ["0/weight", "0/weight.grad", "1/weight", "1/weight.grad"]
    check_row(stats["0/weight"], model[0].weight)
    check_row(stats["0/weight.grad"], model[0].weight.grad.to_dense() / 8)


def test_the_first_fault_is_found_after_folding(arithmetic):
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        for call in range(100):
            tx.add_stats(model, "mask", torch.tensor(-math.inf))
            for name, first in (("late", 41), ("early", 40)):
                tx.add_stats(model, name, torch.tensor(math.inf if call >= first else 1.0))
        assert ctx.get_stats().first_nonfinite().key == "early"


@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.cpu_only("it counts the host's memory")
def test_a_long_block_takes_constant_memory(leaf):
    model, x = nn.Identity(), torch.ones(2, requires_grad=True)

    def held_after(calls):
        for _ in range(calls):
            y = x if leaf else 2 * x
            tx.add_stats(model, "x", y)
            y.sum().backward()
        gc.collect()  # which also empties Python's free lists
        return tracemalloc.get_traced_memory()[0]

    with tx.ExtraContext(model) as ctx:
        tracemalloc.start()
        try:
            # Python 3.10 gives each function a cache in its 1,024th call.
            before, after = held_after(1280), held_after(960)
        finally:
            tracemalloc.stop()
        assert ctx.get_stats()["x.grad"].count == 4480
    assert after - before < 8 * 960


def test_it_outlives_its_block_pickles_and_prints():
    stats = pickle.loads(pickle.dumps(stats_of(torch.tensor([-2.0, 0.0, 2.0, math.nan]))))
    assert str(stats).splitlines() == [
        "key  count  nonfinite  zeros  mean  rms   absmax  kurtosis",
        "x    4      1          0.25   0     1.63  2       1.5       <- first non-finite",
    ]
    assert stats.scalars()["x/absmax"] == 2 and len(stats.scalars()) == 7
    assert (stats.first_nonfinite().key, stats.first_nonfinite().rank) == ("x", 0)
    assert str(stats.first_nonfinite()).startswith("The first non-finite value is in 'x'")


def test_the_summary_lists_statistics():
    model = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        tx.add_stats(model, "x", torch.tensor([-3.0, math.nan]))
        assert " ".join(ctx.summary().split()[5:]) == "x - stats 1 absmax 3 <- non-finite"


@pytest.mark.parametrize("value", [1.0, None, torch.arange(3)])
def test_a_value_that_is_no_floating_tensor(value):
    with pytest.raises(TypeError, match=r"add_stats\('x'\) needs a floating-point tensor"):
        stats_of(value)


@pytest.mark.parametrize("scale", [0, -1.0, math.nan, math.inf, None, "2", torch.ones(2)])
def test_a_bad_scale(scale):
    with pytest.raises(ValueError, match="positive number"):
        stats_of(scale=scale)


def test_a_name_that_a_parameter_has_too():
    model = nn.Linear(2, 2)
    with tx.ExtraContext(model) as ctx:
        tx.add_stats(model, "weight", 2 * model.weight)
        with pytest.raises(ValueError, match="'weight' would stand for two rows"):
            ctx.get_stats(parameters=True)


def history_of(layers, steps):
    model, history = nn.Sequential(*[nn.Linear(2, 2) for _ in range(layers)]), {}
    with tx.monitor(model, nn.Linear):
        for step in steps:
            with tx.ExtraContext(model) as ctx:
                model(torch.full((2,), math.nan if step == 30 else 1.0)).sum().backward()
                history[step] = ctx.get_stats()
    return history


def test_the_plot_shows_each_cell_and_marks_the_bad_ones():
    pytest.importorskip("matplotlib")
    history = history_of(3, [30, 0, 10])
    values, gradients = tx.plot_stats(history).axes[:2]
    sizes, marks = values.collections[0].get_array().reshape(3, 3), values.collections[1]
    assert sizes[2, 1] == history[10]["2/output"].rms
    assert [path.contains_point((30, y)) for y, path in enumerate(marks.get_paths())] == [True] * 3
    zeros = tx.plot_stats(history, "zeros").axes[0].collections[0].get_array().reshape(3, 3)
    assert zeros[2, 1] == history[10]["2/output"].zeros
    with pytest.raises(ValueError, match="one of rms, absmax"):
        tx.plot_stats(history, "count")
    assert (
        gradients.collections[0].get_array().reshape(3, 3)[0, 0] == history[0]["0/output.grad"].rms
    )
    assert [label.get_text() for label in values.get_yticklabels()] == ["0", "1", "2"]


def test_the_labels_of_200_rows_do_not_overlap():
    backend = pytest.importorskip("matplotlib.backends.backend_agg")
    figure = tx.plot_stats(history_of(200, [0]))
    backend.FigureCanvasAgg(figure).draw()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert len(boxes) > 40 and not any(box.count_overlaps(boxes) > 1 for box in boxes)


def test_what_the_plot_cannot_draw(monkeypatch):
    pytest.importorskip("matplotlib")
    with pytest.raises(TypeError, match="dict from steps"):
        tx.plot_stats(stats_of(torch.ones(1)))
    with pytest.raises(ValueError, match="no statistics"):
        tx.plot_stats({0: stats_of()})
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        tx.plot_stats({})


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("convert", [torch.Tensor.coalesce, torch.Tensor.to_sparse_csr])
def test_a_sparse_tensor_is_not_made_dense(convert):
    size, places = 300_000, torch.tensor([[0, 1], [1, 0]])
    sparse = torch.sparse_coo_tensor(places, torch.tensor([3.0, -4.0]), (size, size))
    (row,) = stats_of(convert(sparse)).values()
    assert (row.count, row.absmax, row.rms) == (size**2, 4, pytest.approx(5 / size))
    assert row.zeros == 1 - 2 / size**2
