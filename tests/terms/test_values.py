"""A value as users really give it is exact, or refused with our own message."""

import collections
import enum
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.helpers.attach import Logs
from tests.models import close, plain


@pytest.fixture
def ctx():
    with tx.ExtraContext(nn.Identity()) as context:
        yield context


@pytest.fixture(params=[torch.bfloat16, torch.float32, torch.float64])
def any_default_dtype(request):
    torch.set_default_dtype(request.param)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
@pytest.mark.parametrize("repeats", [1, 128])
@pytest.mark.parametrize(
    "value", [1001, 1001.0, 20_000_001, 20_000_001.0, math.exp(100), 1e-60, 6 * 10**18, 42 * 10**18]
)
def test_a_number_keeps_its_value(ctx, any_default_dtype, value, op, repeats):
    for _ in range(repeats):
        ctx.add_metric("m", value, op)
    expected = value * repeats if op == "sum" else value
    assert ctx.get_metrics()["m"].item() == pytest.approx(expected, rel=1e-14, abs=0)


def test_ordinary_numbers_are_float32(ctx):
    for name, value in {"float": 0.1, "int": 3, "zero": 0.0, "inf": math.inf}.items():
        ctx.add_metric(name, value)
    assert {value.dtype for value in ctx.get_metrics().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("values", "options", "expected", "dtype"),
    [
        ([10**9] * 3, {"op": "sum"}, 3 * 10**9, torch.int64),
        ([2**60 + 1, 2], {"op": "sum"}, 2**60 + 3, torch.int64),
        ([20_000_001] * 99, {}, 20_000_001, torch.int32),
        ([tensor(2.0**24), tensor(1.0)], {"op": "sum"}, 2**24 + 1, torch.int32),
        ([2**24 + 1, tensor(2.0)], {"op": "sum"}, 2**24 + 3, torch.int32),
        ([3] * 7, {"weight": 0.1}, 3, torch.int32),
        ([6 * 10**18] * 2, {"op": "sum"}, 12 * 10**18, torch.float64),
    ],
)
def test_an_int_metric_neither_wraps_nor_rounds(ctx, values, options, expected, dtype):
    for value in values:
        ctx.add_metric("n[int]", value, **options)
    result = ctx.get_metrics()["n"]
    assert (result.item(), result.dtype) == (expected, dtype)


def test_an_int_metric_that_loses_a_fraction_says_so(ctx):
    for value in (1, 2):
        ctx.add_metric("n[int]", value)
    with pytest.warns(UserWarning, match=r"mean of the metric 'n\[int\]' is no whole number"):
        assert ctx.get_metrics()["n"] == 1


class Level(enum.IntEnum):
    ONE = 1


Pair = collections.namedtuple("Pair", "name index")


@pytest.mark.parametrize(
    "keys",
    [
        [1, 1.0, True, np.int64(1), np.float32(1), np.True_, Level.ONE, Fraction(1)],
        [("a", 1), Pair("a", 1), (np.str_("a"), 1.0)],
        [(2, 3), torch.Size([2, 3])],
        [0.5, Fraction(1, 2)],
    ],
)
def test_equal_keys_find_the_same_object(ctx, keys):
    for index, key in enumerate(keys):
        ctx[key] = index
        assert [ctx[other] for other in keys] == [index] * len(keys)


def test_abs_max_is_a_maximum_over_calls():
    layer = Logs()
    layer.activate_logging()
    with tx.ExtraContext(layer) as ctx:
        layer(tensor([1.0, -99.0]))
        layer(tensor([1.0, 3.0]))
        metrics = plain(ctx.get_metrics())
    assert (metrics["abs-max_x"], metrics["mean_x"]) == (99, -23.5)


FORMATS = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:.*quantize_per_tensor")
@pytest.mark.needs_torch(2, 4)
@pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
@pytest.mark.cpu_only("quantized kernels")
def test_other_formats_work_like_dense_floats(ctx, convert):
    x = tensor([[0.0, 1.5], [-2.0, 0.0]])
    for _ in range(70):
        for add in (ctx.add_loss, ctx.add_metric, ctx.add_output):
            add("x", convert(x))
    close((ctx.get_losses()["x"], ctx.get_metrics()["x"]), (70 * x, x))
    close(ctx.get_outputs()["x"].to_dense().float(), x.expand(70, 2, 2))
    assert "error" not in ctx.summary()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.not_simulated("nested tensors")
def test_what_cannot_be_combined_gets_our_message(ctx):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    with pytest.raises(ValueError, match="'h' is a nested tensor"):
        ctx.add_output("h", nested)
    for _ in range(70):
        ctx.add_metric("m", tensor(1j), "max")
    with pytest.raises(ValueError, match="'m' is complex"):
        ctx.get_metrics()


def test_a_number_with_a_device_weight_goes_to_the_device(ctx):
    """A meta tensor stands for the GPU: copying it to the CPU raises, where CUDA would wait."""
    for _ in range(70):
        ctx.add_metric("rate", 0.5, weight=torch.ones((), device="meta"))
    assert ctx.get_metrics()["rate"].is_meta


def test_outputs_of_different_modules_may_differ_in_shape():
    model = nn.ModuleList([nn.Identity(), nn.Identity()])
    with tx.ExtraContext(model) as ctx:
        for index in (0, 1, 0, 1):
            tx.add_output(model[index], "h", torch.ones(index + 1))
        assert [h.shape for h in ctx.get_outputs(by_module=True).values()] == [(2, 1), (2, 2)]
        with pytest.raises(ValueError, match=r"shape mismatch.*by_module=True"):
            ctx.get_outputs()
