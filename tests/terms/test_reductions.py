import math

import numpy as np
import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.models import Stack, batch, check_step, close, plain, with_twin

BY_HAND = {
    "sum": lambda stacked: stacked.sum(0),
    "mean": lambda stacked: stacked.mean(0),
    "max": lambda stacked: stacked.amax(0),
    "min": lambda stacked: stacked.amin(0),
}


@pytest.fixture
def ctx():
    with tx.ExtraContext(nn.Identity()) as context:
        yield context


@pytest.mark.parametrize("backward_inside", [True, False])
def test_a_step_matches_the_twin(backward_inside):
    check_step(*with_twin(Stack()), forwards=3, backward_inside=backward_inside)


@pytest.mark.parametrize("op", BY_HAND)
@pytest.mark.parametrize("explicit", [True, False])
def test_losses_reduce_elementwise_with_gradients(ctx, op, explicit):
    terms = torch.randn(5, 3, requires_grad=True)
    for index, term in enumerate(terms):
        ctx.add_loss("z", term, op if explicit and index == 2 else None)
    result = (ctx.get_losses() if explicit else ctx.get_losses(default_op=op))["z"]
    expected = BY_HAND[op](terms)
    close(result, expected)
    close(*(torch.autograd.grad(value.sum(), terms) for value in (result, expected)))


@pytest.mark.parametrize("op", BY_HAND)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_long_series_reads_the_same_under_any_default_op(ctx, op, dtype):
    terms = (100 * torch.randn(700, 2)).to(dtype)
    for term in terms:
        ctx.add_metric("m", term)
        ctx.add_loss("z", term)
    expected = BY_HAND[op](terms.float() if op == "mean" else terms)
    close(ctx.get_metrics(op)["m"], expected)
    close(ctx.get_losses(op)["z"], expected)
    close(torch.stack(ctx.losses["z"]), terms)
    assert " 700 " in ctx.summary()


@pytest.mark.not_simulated("float64 for sums, and speed")
def test_a_long_loop_holds_few_tensors_and_does_not_drift():
    model = Stack(3)
    with tx.ExtraContext(model) as ctx:
        for _ in range(10_000):
            for index, layer in enumerate(model.layers):
                tx.add_metric(layer, "m", tensor(0.1 + index))
        assert len(ctx._collector.named_entries("metric")["m"]) <= 3 * 65
        expected = {f"layers.{index}/m": tensor(0.1 + index) for index in range(3)}
        close(ctx.get_metrics(by_module=True), expected, rtol=1e-7, atol=0)


def test_faults_survive_folding(ctx):
    ctx.add_metric("m", torch.ones(2))
    for _ in range(200):
        ctx.add_metric("m", 1.0)
    with pytest.raises(ValueError, match=r"'m' has a shape mismatch"):
        ctx.get_metrics()


def test_records_and_results_are_copies(ctx):
    value = torch.ones(())
    ctx.add_loss("z", value)
    ctx.add_metric("m", value, weight=value)
    ctx.add_metric("m", 3.0)
    ctx.add_output("o", value, "list")
    value += 10
    for result in (ctx.get_losses()["z"], ctx.losses["z"][0], ctx.get_outputs()["o"][0]):
        result += 5
    ctx.total_loss().add_(5)
    assert (ctx.get_losses()["z"], ctx.get_metrics()["m"], ctx.get_outputs()["o"]) == (1, 2, [1])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((1.0, "sum"), (1.0, "max"), "'m' was recorded with op='sum' and with op='max'"),
        ((1.0, "median"), None, "Unsupported operation 'median' for the metric 'm'"),
        ((torch.ones(2), None), (torch.ones(3), None), r"'m' has a shape mismatch.*\(2,\).*\(3,\)"),
    ],
)
def test_terms_that_do_not_fit_are_named_with_their_module(first, second, message):
    model = Stack()
    with tx.ExtraContext(model) as ctx:
        for call in filter(None, (first, second)):
            tx.add_metric(model.layers[1], "m", *call)
        with pytest.raises(ValueError, match=message + r".*'layers\.1'"):
            ctx.get_metrics()
        assert "error:" in ctx.summary()


@pytest.mark.parametrize("method", ["add_loss", "add_metric", "add_output"])
@pytest.mark.parametrize(
    "args", [("z", None), ("z", "1"), ("z", [1.0]), ("z", tensor(1.0), 0.01), (tensor(1.0), "z")]
)
def test_bad_arguments_fail_at_the_call(ctx, method, args):
    for context in (ctx, tx.get_context(nn.Identity().eval())):
        with pytest.raises(TypeError, match=method):
            getattr(context, method)(*args)
    assert ctx.summary().count("\n") == 0


def test_numbers_and_exact_tensors_are_metrics(ctx):
    for value in (1, 2.0, True, np.float32(4), np.int64(5), np.array(6.0), tensor(7), tensor(True)):
        ctx.add_metric("mixed", value)
    for value in (tensor(1), tensor(2)):
        ctx.add_metric("ints", value)
        ctx.add_metric("count[int]", value * 1.0, "sum")
        ctx.add_metric("any", value > 1, "max")
    metrics = ctx.get_metrics()
    assert plain(metrics) == {"mixed": 27 / 8, "ints": 1.5, "count": 3, "any": True}
    assert metrics["count"].dtype == torch.int32


def test_names_that_read_the_same_are_refused(ctx):
    ctx.add_metric("n", 1)
    ctx.add_metric("n[int]", 1)
    with pytest.raises(ValueError, match="both read as 'n'"):
        ctx.get_metrics()


def test_a_number_as_a_loss_is_pointed_out(ctx):
    ctx.add_loss("z", 0)
    with pytest.warns(UserWarning, match=r"add_loss\('z'\) got a number"):
        ctx.add_loss("z", 0.5)
    assert ctx.total_loss() == 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_reduces_in_float32(ctx, dtype):
    for _ in range(3):
        ctx.add_loss("z", tensor(49152, dtype=dtype))
        ctx.add_output("o", tensor(1, dtype=dtype))
    close(ctx.get_losses()["z"], tensor(3 * 49152.0))
    assert ctx.get_outputs()["o"].dtype == dtype


def test_gradient_modes(ctx):
    x = torch.ones((), requires_grad=True)
    loss = 3 * x
    ctx.add_metric("m", loss)
    with torch.no_grad():
        ctx.add_loss("z", loss)
        assert not ctx.get_losses()["z"].requires_grad
    ctx.get_losses()["z"].backward()
    assert x.grad == 3
    assert not ctx.get_metrics()["m"].requires_grad


@pytest.mark.parametrize("repeats", [1, 100])
def test_weighted_means(ctx, repeats):
    for _ in range(repeats):
        ctx.add_metric("m", 1.0, weight=3)
        ctx.add_metric("m", 5.0, weight=tensor([2]))
        ctx.add_metric("m", 11.0)
        ctx.add_metric("m", math.nan, weight=0)
        ctx.add_metric("each", tensor([1.0, 1.0]), weight=tensor([1, 3]))
        ctx.add_metric("each", tensor([3.0, 5.0]), weight=1)
    assert plain(ctx.get_metrics("sum")) == {"m": 4.0, "each": [2.0, 2.0]}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"weight": "3"}, TypeError),
        ({"weight": -1}, ValueError),
        ({"weight": torch.ones(3)}, ValueError),
        ({"weight": 1, "op": "max"}, ValueError),
    ],
)
def test_bad_weights(ctx, options, error):
    with pytest.raises(error, match=r"add_metric\('m'\).*weight"):
        ctx.add_metric("m", torch.ones(2), **options)


def test_outputs(ctx):
    ctx.add_output("one", torch.ones(2))
    for rows in (1, 3):
        ctx.add_output("cat", torch.ones(rows, 2), op="cat")
        ctx.add_output("list", torch.ones(2, rows), "list" if rows == 1 else None)
    with pytest.raises(ValueError, match="'one' has a shape mismatch"):
        ctx.add_output("one", torch.ones(3))
    with pytest.raises(ValueError, match="'cat' has a shape mismatch"):
        ctx.add_output("cat", torch.ones(1, 5))
    with pytest.raises(ValueError, match="no axis"):
        ctx.add_output("scalar", torch.ones(()), "cat")
    expected = {
        "one": torch.ones(1, 2),
        "cat": torch.ones(4, 2),
        "list": [torch.ones(2, 1), torch.ones(2, 3)],
    }
    close(ctx.get_outputs(), expected)


def test_total_loss(ctx):
    assert ctx.total_loss() == 0
    ctx.add_loss("a", tensor(2.0))
    ctx.add_loss("b", tensor([3.0]))
    ctx.add_loss("c", tensor(5.0))
    close(ctx.total_loss({"a": 0.5, "b": tensor(2.0)}), tensor(12.0))
    for weights in (0.5, {"a": "1"}):
        with pytest.raises(TypeError, match="weight"):
            ctx.total_loss(weights)
    ctx.add_loss("wide", torch.ones(2))
    with pytest.raises(ValueError, match=r"'wide' has shape \(2,\)"):
        ctx.total_loss()


def test_a_stray_weight_warns_once_for_a_model():
    model = Stack()
    with pytest.warns(UserWarning, match="'auks' matches no.*closest is 'aux'") as caught:
        for _ in range(3):
            with tx.ExtraContext(model) as ctx:
                model(batch())
                ctx.total_loss({"auks": 0.1})
    assert [warning.filename for warning in caught] == [__file__]


def test_summary():
    model = Stack()
    with tx.ExtraContext(model) as ctx:
        tx.add_loss(model.layers[0], "z", tensor(1.5))
        tx.add_loss(model.layers[0], "z", tensor(2.0))
        tx.add_loss(model.layers[1], "z", tensor(math.inf))
        tx.add_metric(model, "load", tensor([0.25, 0.75]))
        tx.add_output(model, "h", torch.ones(3))
        assert ctx.summary().splitlines() == [
            "name  module    kind    count  value",
            "z     layers.0  loss    2      3.5",
            "z     layers.1  loss    1      inf  <- non-finite",
            "load  -         metric  1      [0.25, 0.75]",
            "h     -         output  1      shape (1, 3)",
        ]
