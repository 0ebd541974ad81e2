"""Rarer programs, which must give compiled what they give eagerly."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import Layer, Script, Stack, batch, close, gradients, with_twin
from torchextractx._modes import compiled, intake

pytestmark = pytest.mark.needs_torch(2, 11)


class Busy(Layer):
    def forward(self, x):
        context = tx.get_context(self)
        context.add_hook("hook", print)
        context.log("ran")
        tx.add_stats(self, "x", x)
        return tx.watch(self, "y", super().forward(x))


def extracted(model, run, x):
    model.zero_grad()
    logs = []
    with tx.ExtraContext(model, logs.append) as ctx:
        for _ in range(2):
            (feature,) = run(x).values()
            (feature.sum() + ctx.pop_loss()).backward()
        terms = ctx.get_losses(by_module=True), ctx.get_metrics(by_module=True), ctx.get_gradients()
        rows = {key: row.rms for key, row in ctx.get_stats().items()}
        counts = len(logs), len(ctx.hooks["hook"])
    first = next(module for module in model.modules() if isinstance(module, Busy))
    return terms, rows, counts, gradients(first)


@pytest.mark.parametrize("how", ["per block", "a checkpoint in the graph"])
def test_nothing_counts_past_the_stop_of_extract(compiler, how):
    def body(self, x):
        y = self.inner(x) if how == "per block" else checkpoint(self.inner, x, use_reentrant=False)
        return self.last(y)

    model = nn.Sequential(Script(body, inner=Stack(4, Busy), last=Busy()))
    run, x = tx.extract(model, "0.inner.layers.0"), batch(requires_grad=True)
    expected = extracted(model, run, x)
    if how == "per block":
        compiler.each(model)
    close(extracted(model, run if how == "per block" else compiler(run), x), expected)


def test_nor_in_a_context_that_the_graph_opens(compiler):
    model = Script(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=Stack(3))
    run, x = tx.with_extras(tx.extract(model, "inner.layers.0")), batch()
    close(compiler(run)(x)[1].losses, {"aux": model.inner.layers[0].terms(x)[1]})


@pytest.mark.parametrize("whole", [True, False])
def test_reads_in_a_pause_that_the_graph_opens(compiler, whole):
    def body(self, x):
        context = tx.get_context(self)
        return x * context.get("gain") + context.get_metrics()["m"]

    def teach(ctx, x):
        with ctx.paused(*[] if whole else [model]):
            return model(x)

    model, x, run, counts = Script(body), batch(), compiler(teach), set()
    for gain in (2.0, 3.0):
        with tx.ExtraContext(model) as ctx:
            ctx["gain"] = torch.tensor(gain)
            ctx.add_metric("m", torch.ones(()))
            close(run(ctx, x), gain * x + 1)
        counts.add(compiler.count)
    assert len(counts) == 1


@pytest.mark.parametrize("key", ["\u00b5", "\u03bc", "\ufb01t", "温度", "class", "a.b", ("µ", 1)])
def test_any_string_is_a_shared_key(compiler, key):
    def body(self, x):
        context = tx.get_context(self)
        context[key] = context[key] * x
        return context[key]

    model, x = Script(body), batch()
    with tx.ExtraContext(model) as ctx:
        ctx[key] = torch.tensor(2.0)
        close((compiler(model)(x), ctx[key]), (2 * x, 2 * x))


def compiled_backward(loss, compiler, **options):
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward(**options)


@pytest.mark.parametrize("reads", ["total_loss", "get_losses first", "pop_loss"])
def test_a_compiled_backward_is_one_graph(compiler, reads):
    (model, twin), x = with_twin(Stack()), batch()
    for _ in range(3):
        with tx.ExtraContext(model) as ctx:
            y = model(x)
            if reads == "get_losses first":
                ctx.get_losses()
            total = ctx.pop_loss() if reads == "pop_loss" else ctx.total_loss()
            compiled_backward(y.sum() + total, compiler)
        y, aux, _ = twin.terms(x)
        (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))
    assert compiler.count <= 2  # the first backward finds no `.grad`


def test_training_twice_is_reported_under_a_compiled_backward(compiler):
    model = Stack()
    with pytest.raises(RuntimeError, match="trained again"), tx.ExtraContext(model) as ctx:
        for _ in range(2):
            compiled_backward(model(batch()).sum() + ctx.total_loss(), compiler, retain_graph=True)


class Positive(nn.Module, tx.LoggingMixin):
    def forward(self, x):
        self.log(positive=x[x > 0], scale=2)
        return x.sin()


def test_logging_a_tensor_whose_size_depends_on_the_data(compiler):
    layer = Positive()
    layer.activate_logging()

    def logged(run, x):
        with tx.ExtraContext(layer) as ctx:
            run(torch.tensor(x))
            return layer.log_dict, ctx.get_metrics()

    run = compiler(layer)
    for x in ([1.0, 2.0, -1.0], [3.0, -1.0, -1.0], [-1.0, -1.0, -1.0]):
        close(logged(run, x), logged(layer, x), equal_nan=True)
    assert compiler.count == 1


@pytest.mark.parametrize("rare", [(), (3.0, (0, 1))], ids=["plain", "weight and mesh"])
def test_a_traced_read_sees_the_term_that_receive_will_make(rare):
    model = nn.Identity()
    args = (model, "metric", "m", torch.ones(()), "mean", False, *rare)
    kind, name, early = compiled._as_received(args)
    with tx.ExtraContext(model) as ctx:
        intake.receive(ctx, *args)
        (late,) = ctx._collector.series[kind][name].terms
    for field in ("owner", "value", "op", "gradients_off", "weight", "mesh"):
        assert getattr(early, field) is getattr(late, field)
