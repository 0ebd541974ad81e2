"""`monitor` and `add_stats` in compiled code, against plain hooks in eager code."""

import math

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import (
    CHECKPOINTS,
    LAYOUTS,
    Inner,
    check_input_rows,
    check_monitored,
    check_row,
    layers,
    monitored_on_ranks,
    sequences,
)
from tests.models import Script, batch

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.mark.parametrize("part", ["whole", "module"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(compiler, layout, part):
    model, twin = layers(layout)
    tx.monitor(model, Inner)
    compiler.each([outer.inner for outer in model] if part == "module" else [])
    check_monitored(model, twin, compiler(model) if part == "whole" else model)
    assert compiler.count == 1


def test_a_view_with_uses_on_both_sides_of_a_graph_is_reported(compiler):
    model = Script(lambda self, x: (view := x.transpose(0, 1), view.exp()))
    with tx.monitor(model), tx.ExtraContext(model) as ctx:
        with pytest.warns(UserWarning, match="no row 'output.grad'"):
            sum(compiler(model)(2 * sequences())).sum().backward()
        assert list(ctx.get_stats()) == ["output", "output.1", "output.1.grad"]
        assert "No row for 'output.grad': a compiled graph" in repr(ctx.get_stats())


def test_a_graph_may_return_several_slices_of_a_linear_layers_output(compiler):
    model = Script(lambda self, x: ((h := self.qk(x))[..., :3], h[..., 3:]), qk=nn.Linear(6, 6))
    with tx.monitor(model, "qk"), tx.ExtraContext(model) as ctx:
        q, k = compiler(model)(sequences())
        (q * k).sum().backward()
        check_row(ctx.get_stats()["qk/output.grad"], k, q)


@pytest.mark.parametrize("place", ["in the graph", "around the graph"])
@pytest.mark.parametrize("kind", list(CHECKPOINTS)[1:])
def test_checkpoints(compiler, kind, place):
    model, twin = layers("used inside and outside", kind)
    tx.monitor(model, Inner)
    compiler.each(model if place == "in the graph" else [outer.inner for outer in model])
    check_monitored(model, twin)


@pytest.mark.parametrize("whole", [True, False])
def test_under_inductor(inductor, whole):
    model, twin = layers("a view changed in place", "non-reentrant" if whole else "none")
    tx.monitor(model, Inner)
    inductor.each([model] if whole else model)
    check_monitored(model, twin)


def test_the_arithmetic_under_inductor(inductor):
    model = Script(lambda self, x: tx.add_stats(self, "x", x))
    call = inductor(model)
    for size, bad in ((1e-30, math.nan), (1e30, math.inf), (1.0, -math.inf)):
        x = (size * torch.randn(30, 50).relu()).bfloat16()
        x[0, :7] = bad
        with tx.ExtraContext(model) as ctx:
            call(x)
            stats = ctx.get_stats()
        check_row(stats["x"], x)
        assert (stats.first_nonfinite() is None) == (bad == -math.inf)


def test_a_step_that_is_switched_off_costs_one_graph_without_statistics(compiler):
    model, twin = layers("plain", depth=6)
    tx.monitor(model, Inner)
    compiler.each(model)
    for _ in range(2):
        check_monitored(model, twin)
        with tx.ExtraContext(model, ignore="stats/*") as ctx:
            model(sequences()).sum().backward()
            assert not ctx.get_stats()
    assert ["torchextractx" in graph.code for graph in compiler.graphs] == [True, False]


def test_an_inputs_gradient_is_only_the_modules_part(compiler):
    check_input_rows(compiler)


def test_graph_breaks(compiler):
    model, twin = layers("plain")
    for outer in model:
        outer.inner.linear.forward = torch.compiler.disable(outer.inner.linear.forward)
    tx.monitor(model, Inner)
    check_monitored(model, twin, compiler(model, fullgraph=False))


def test_sizes_that_change_or_depend_on_data(compiler):
    def body(self, x):
        tx.add_stats(self, "x", doubled := 2 * x)
        tx.add_stats(self, "positive", positive := doubled[doubled > 0])
        return positive.square().sum()

    model, inputs = Script(body), [batch(3), -batch(4).abs(), batch(5)]
    with tx.ExtraContext(model) as ctx:
        for x in inputs:
            compiler(model, dynamic=True)(x.requires_grad_()).backward()
        stats = ctx.get_stats()
    check_row(stats["x.grad"], *[4 * x.relu() for x in inputs])
    check_row(stats["positive"], *[2 * x[x > 0] for x in inputs])
    check_row(stats["positive.grad"], *[4 * x[x > 0] for x in inputs])
    assert compiler.count == 1


def test_a_long_block_keeps_nothing_for_each_call(compiler):
    model = nn.Sequential(nn.Linear(6, 6))
    compiler.each(model)
    with tx.monitor(model, "0"), tx.ExtraContext(model) as ctx:
        for _ in range(100):
            model(batch()).sum().backward()
        book = ctx._collector.gradients
        assert not book._in_graphs and all(len(t.loose) < 40 for t in book.tallies.values())
        assert ctx.get_stats()["0/output.grad"].count == 2400


def test_compiled_autograd(compiler):
    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    model, twin = layers("used inside and outside")
    tx.monitor(model, Inner)
    compiler.each(model[:1])
    check_monitored(model, twin, backward=backward)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "tensor"])
def test_two_ranks(ranks, wrapper):
    ranks(monitored_on_ranks, wrapper, "aot_eager")


def test_every_module_of_llama(compiler):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    tokens, found = torch.randint(16, (2, 5)), []
    tx.monitor(model, inputs=True)
    for call in (model, compiler(model)):
        with tx.ExtraContext(model) as ctx:
            call(tokens, labels=tokens).loss.backward()
            found.append(ctx.get_stats().scalars())
    assert "model.layers.0.self_attn/input.grad/rms" in found[0]
    assert found[1] == pytest.approx(found[0], rel=1e-3, abs=1e-7, nan_ok=True)
