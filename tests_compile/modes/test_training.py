"""Values, gradients and compile counts of training steps, against the by-hand twin."""

import re
import sys

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.models import Layer, Stack, batch, check_step, close, gradients, is_unbound, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


def test_inductor_whole_model_many_forwards(inductor):
    model, twin = with_twin(Stack())
    compiled = inductor(model)
    for forwards in (1, 12, 2):
        check_step(model, twin, compiled, forwards=forwards)
    assert inductor.count == 1


def test_stacked_terms_keep_their_own_gradients_and_share_kernels():
    from torch._inductor.utils import run_and_get_code  # old releases lack it

    def backward_kernels(depth):
        (model, twin), x = with_twin(Stack(depth)), batch(requires_grad=True)

        def step(net, call):
            with tx.ExtraContext(net) as ctx:
                y = call(x)
                (y.mean() + sum(i * term for i, term in enumerate(ctx.losses["aux"]))).backward()

        _, (_, backward) = run_and_get_code(step, model, torch.compile(model, fullgraph=True))
        step(twin, twin)
        close(gradients(model), gradients(twin))
        return len(set(re.findall(r'extern "C".*?\n}', backward, re.S)))

    assert backward_kernels(8) == backward_kernels(5) > 0


def test_dynamic_shapes(compiler):
    model, twin = with_twin(Stack())
    compiled = compiler(model, dynamic=True)
    for rows in (3, 5, 9):
        check_step(model, twin, compiled, rows=rows)
    assert compiler.count == 1


def test_a_nested_region_keeps_every_term(compiler):
    class Region(Layer):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return Layer.forward(self, x)

    model, twin = with_twin(Stack(3, Region))
    check_step(model, twin, compiler(model))


class Breaking(Layer):
    def forward(self, x):
        y, aux, size = self.terms(x)
        tx.get_context(self).add_loss("aux", (torch._dynamo.graph_break(), aux)[1])
        tx.get_context(self).add_metric("size", size)
        return y


def test_a_graph_break_among_the_arguments(compiler):
    model, twin = with_twin(Stack(12, Breaking))
    compiled = compiler(model, fullgraph=False)
    check_step(model, twin, compiled)
    with tx.ExtraContext(model) as ctx:
        compiled(batch(requires_grad=True))
        assert list(ctx.get_losses(by_module=True)) == [f"layers.{i}/aux" for i in range(12)]
    assert compiler.count == 2
    tx.configure_null_context_behavior("silent")
    compiled(batch(requires_grad=True))
    assert compiler.count == 3  # without a context, nothing is left to compute after the break


@pytest.mark.parametrize("reentrant", [None, False])
def test_a_context_opened_inside_the_graph(compiler, reentrant):
    model, twin = with_twin(Stack(reentrant=reentrant))

    @compiler
    def step(x, weight):
        with tx.ExtraContext(model) as ctx:
            total = model(x).mean() + ctx.total_loss({"aux": weight})
            return total, ctx.get_metrics(by_module=True)

    for weight in (0.1, 0.2, 0.3):
        x = batch()
        total, metrics = step(x, torch.tensor(weight))
        total.backward()
        y, aux, size = twin.terms(x)
        (y.mean() + weight * aux).backward()
        close((metrics["layers.0/size"] + metrics["layers.1/size"]) / 2, size)
    close(gradients(model), gradients(twin))
    assert compiler.count == 1 and is_unbound(model)


def test_a_graph_break_inside_a_block_that_compiled_code_opened(compiler):
    model, twin = with_twin(Stack(2, Breaking))

    def step(x):
        with tx.ExtraContext(model) as ctx:
            return model(x).mean() + ctx.total_loss()

    x = batch()
    compiler(step, fullgraph=False)(x).backward()
    y, aux, _ = twin.terms(x)
    (y.mean() + aux).backward()
    close(gradients(model), gradients(twin))
    assert is_unbound(model)


def test_a_context_made_outside_and_entered_inside(compiler):
    model, x = Stack(), batch()

    def step(context):
        with context:
            model(x)
            return context.total_loss()

    context = tx.ExtraContext(model)
    close(compiler(step, fullgraph=False)(context), model.terms(x)[1])
    assert not context.active and is_unbound(model)


def test_reading_an_outer_context_inside_the_graph(compiler):
    model, twin = with_twin(Stack())

    @compiler
    def running_total(x):
        model(x)
        ctx = tx.get_context(model)
        return ctx.total_loss(), ctx.get_metrics(), ctx.get_metrics(by_module=True)

    inputs = [batch() for _ in range(40)]
    with tx.ExtraContext(model) as ctx:
        counts = []
        for x in inputs:
            total, metrics, by_module = running_total(x)
            counts.append(compiler.count)
        close((metrics, by_module), (ctx.get_metrics(), ctx.get_metrics(by_module=True)))
    expected = sum(twin.terms(x)[1] for x in inputs)
    close(total, expected)
    torch.autograd.backward([total, expected])
    close(gradients(model), gradients(twin))
    assert counts[1] == counts[-1]  # one graph with no earlier terms, and one with some


def test_two_contexts_in_one_graph_and_then_one(compiler):
    teacher, student = Stack(), Stack(3)
    compiled, x = compiler(lambda x: teacher(x) - student(x)), batch()
    with tx.ExtraContext(teacher) as first, tx.ExtraContext(student) as second:
        compiled(x)
        close(first.total_loss(), teacher.terms(x)[1])
        close(second.total_loss(), student.terms(x)[1])
    with tx.ExtraContext(nn.ModuleList([teacher, student])) as both:
        compiled(x)
        assert len(both.losses["aux"]) == 5


def test_compiled_and_eager_modules_keep_call_order_and_keys(compiler):
    model, twin = with_twin(Stack(4))
    model.layers[1] = compiler(model.layers[1])
    compiler.each([model.layers[2]])
    x = batch(requires_grad=True)
    results = []
    for root, call in ((twin, twin), (model, model), (compiler(twin),) * 2):
        with tx.ExtraContext(root) as ctx:
            call(x)
            results.append((ctx.losses, ctx.get_losses(by_module=True)))
    close(results[1], results[0])
    close(results[2], results[0])


def test_autocast(compiler):
    model, x = Stack(), batch()
    with tx.ExtraContext(model) as ctx, torch.autocast("cpu", torch.bfloat16):
        compiler(model)(x)
        close(ctx.total_loss(), model.terms(x)[1].float(), rtol=0.03)


@pytest.mark.needs_torch(2, 13, before=(2, 14), reason="counted on torch 2.13")
def test_the_guards_that_recording_adds_to_a_compiled_block():
    """Each guard is checked before each run of each block."""

    def guards(forward):
        torch._dynamo.reset()
        layer, found = Layer(), []

        def keep_all(entries):
            found.extend(entries)
            return [True] * len(entries)

        compiled = torch.compile(forward, backend="eager", options={"guard_filter_fn": keep_all})
        with tx.ExtraContext(layer) as ctx:
            compiled(layer, batch())
            ctx.total_loss()
        return len(found)

    assert guards(Layer.forward) - guards(lambda layer, x: layer.terms(x)) == 25


def test_a_graph_without_a_context_asks_no_module_for_a_missing_attribute(compiler):
    """`Module.__getattr__` would raise an error for each module, before each run."""
    model, twin = with_twin(Stack().eval())
    compiled, x, asked = compiler(model), batch(requires_grad=True), []
    compiled(x)

    def profile(frame, event, result):
        if event == "call" and frame.f_code is nn.Module.__getattr__.__code__:
            asked.append(frame.f_locals["name"])

    sys.setprofile(profile)
    try:
        compiled(x)
        assert not hasattr(model, "missing")
    finally:
        sys.setprofile(None)
    assert "missing" in asked and "extra_context" not in asked
    check_step(model, twin, compiled)
    compiled(x)
    assert compiler.count == 2


def record_with_a_default(module, value, op="sum"):
    tx.add_metric(module, "m", value, "sum" if op == "sum" else "max")


@pytest.mark.needs_torch(2, 13, reason="torch 2.11 itself misses a change of these")
def test_the_defaults_of_the_users_own_functions_stay_guarded(compiler, monkeypatch):
    model = nn.Identity()
    compiled = compiler(lambda x: [record_with_a_default(model, value) for value in x])
    for op, expected in {"sum": 4, "max": 3}.items():
        monkeypatch.setattr(record_with_a_default, "__defaults__", (op,))
        with tx.ExtraContext(model) as ctx:
            compiled(torch.tensor([1.0, 3.0]))
            assert ctx.get_metrics() == {"m": expected}
