"""Terms that nobody asked for."""

import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.models import Script


def recording(calls):
    def body(self, x):
        def value(name):
            return lambda: calls.append(name) or x

        tx.add_loss(self, "attention", value("loss"))
        tx.get_context(self).add_metric("attention", value("metric"), weight=2)
        tx.add_metric(self, "rows[int]", value("rows"))
        tx.add_output(self, "h", value("output"))

    return Script(body)


@pytest.mark.parametrize(
    ("ignore", "kept"),
    [
        ((), ["loss", "metric", "rows", "output"]),
        ("metric/*", ["loss", "output"]),
        ("*/attention", ["rows", "output"]),
        (["metric/rows", "output/h"], ["loss", "metric"]),
        ("metric/rows[int]", ["loss", "metric", "output"]),
        ("*", []),
    ],
)
def test_a_function_is_called_only_if_its_term_is_wanted(ignore, kept):
    calls = []
    model = recording(calls)
    with tx.ExtraContext(model, ignore=ignore) as ctx:
        model(tensor(2.0))
        results = [*ctx.get_losses().values(), *ctx.get_metrics().values()]
        assert calls == kept and len(results) + len(ctx.get_outputs()) == len(kept)
        assert all(result == 2 for result in results)
    model.eval()(tensor(2.0))
    assert calls == kept


@pytest.mark.parametrize(
    ("ignore", "error"),
    [
        ("attention", ValueError),
        ("metrics/*", ValueError),
        (3, TypeError),
        (["*", None], TypeError),
    ],
)
def test_a_pattern_that_can_match_nothing_is_refused(ignore, error):
    with pytest.raises(error, match="ignore"):
        tx.ExtraContext(nn.Identity(), ignore=ignore)


@pytest.mark.parametrize("value", [lambda: None, nn.Identity(), torch.Tensor])
def test_a_callable_that_gives_no_value_is_named(value):
    with tx.ExtraContext(nn.Identity()) as ctx, pytest.raises(TypeError, match=r"add_loss\('z'\)"):
        ctx.add_loss("z", value)
