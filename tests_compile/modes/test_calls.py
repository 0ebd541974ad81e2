"""Each call on a context, under `fullgraph=True`."""

import dataclasses
import inspect
import threading

import numpy as np
import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.helpers.attribution import ATTRIBUTIONS, only_looks
from tests.helpers.threads import run_threads
from tests.models import Script, Stack, batch, close, plain

pytestmark = pytest.mark.needs_torch(2, 11)


def blocks(body, count=12):
    return nn.Sequential(*[Script(body) for _ in range(count)])


@pytest.mark.parametrize(("body", "keys"), ATTRIBUTIONS)
def test_terms_find_the_same_modules_as_in_eager_code(compiler, body, keys):
    model = nn.Sequential(Script(body, child=Script(only_looks)))
    with tx.ExtraContext(model) as ctx:
        compiler(model)(batch())
        assert list(ctx.get_metrics(by_module=True)) == keys


def test_get_context_is_the_context(compiler):
    model = Stack()
    with tx.ExtraContext(model) as ctx:
        assert compiler(lambda x: (x + 1, tx.get_context(model.layers[0]) is ctx))(batch())[1]


def test_every_write_shares_one_graph(compiler):
    tx.enable_keras_style_api()
    lines = []

    def body(self, x):
        y = x + 1
        self.add_loss("z", y.sum())
        self.add_metric("rows[int]", x.shape[0], "sum")
        self.add_metric("mean", y.mean(), weight=x.shape[0])
        self.add_metric("numpy", np.float32(2))
        self.add_output("y", y, op="cat")
        self.add_hook("recall", lambda: y)
        tx.get_context(self).log("y", value=y)
        return y.mul_(1)

    model = blocks(body)
    compiler.each(model, dynamic=True)
    with tx.ExtraContext(model, logger=lambda text, value: lines.append(value[0].item())) as ctx:
        model(torch.zeros(2))
        model(torch.ones(6))
        assert plain(ctx.get_metrics()) == {"rows": 96, "mean": 7.25, "numpy": 2}
        assert ctx.get_outputs(by_module=True)["11/y"].tolist() == [12] * 2 + [13] * 6
        assert (
            [hook()[0] for hook in ctx.hooks["recall"]] == lines == [*range(1, 13), *range(2, 14)]
        )
    assert compiler.count == 1


def test_a_logger_gets_finished_objects(compiler):
    @dataclasses.dataclass
    class Event:
        value: torch.Tensor

    seen, model = [], Script(lambda self, x: tx.get_context(self).log(Event(x + 1)))
    with tx.ExtraContext(model, logger=lambda event: seen.append(event.value.item())):
        compiler(model)(tensor(1.0))
    assert seen == [2]


def test_changing_numbers_do_not_recompile_each_step(compiler):
    model = nn.Identity()

    @compiler
    def step(x, index, rate):
        tx.add_metric(model, "index", index, "sum")
        tx.add_metric(model, "rate", rate, weight=rate)
        return x * tx.get_context(model)["step"]

    with tx.ExtraContext(model) as ctx:
        for index in range(2, 14):
            ctx.put(f"unrelated {index}", index)
            ctx.put("step", index)
            assert step(tensor(1.0), index, index / 2) == index
        close(plain(ctx.get_metrics()), {"index": 90, "rate": 818 / 180})
    assert compiler.count == 2  # Dynamo's own: first constant, then symbolic


def test_shared_objects_carry_gradients_between_graphs(compiler):
    def body(self, x):
        ctx = tx.get_context(self)
        assert "a.b" in ctx and not ctx.has("absent") and ctx.pop("absent", 1) == 1
        y = x + ctx.pop("a.b")
        ctx["a.b"] = 2 * y
        return y

    model, x = blocks(body, 5), tensor(1.0, requires_grad=True)
    compiler.each(model)
    with tx.ExtraContext(model) as ctx:
        ctx.put("a.b", x * 1)
        model(x * 1)
        ctx["a.b"].backward()
    assert (x.grad, compiler.count) == (2 * 2 * 3**4, 1)


def test_raw_reads_and_clear_inside_the_graph(compiler):
    model = nn.Identity()

    @compiler
    def step(x):
        ctx = tx.get_context(model)
        ctx.add_loss("z", x)
        ctx.add_output("o", x)
        ctx.add_hook("h", abs)
        before = ctx.losses["z"], ctx.get_outputs()["o"], ctx.hooks["h"], ctx["k"]
        ctx.clear()
        ctx.add_loss("z", 5 * x)
        ctx.put("new", 1)
        return before, ctx.total_loss(), "k" in ctx, ctx.get_module_prefixes(model)

    with tx.ExtraContext(model) as ctx:
        ctx.add_loss("z", tensor(1.0))
        ctx.add_output("o", tensor(1.0))
        ctx.add_hook("h", len)
        ctx.put("k", "v")
        (losses, outputs, hooks, shared), total, kept, paths = step(tensor(2.0))
        assert (losses, outputs.tolist(), hooks, shared) == ([1, 2], [1, 2], [len, abs], "v")
        assert (total, kept, paths) == (10, False, [""])
        assert (ctx.losses, ctx.hooks, "k" in ctx, ctx["new"]) == ({"z": [10]}, {}, False, 1)


def test_a_record_is_a_copy_of_an_input_or_an_output(inductor):
    def body(self, x):
        y = x * 2
        tx.add_output(self, "x", x)
        tx.add_output(self, "y", y)
        tx.add_output(self, "before", y[:1])
        return y.relu_()

    model, x = Script(body), tensor([-1.0, 1.0])
    with tx.ExtraContext(model) as ctx:
        inductor(model)(x).zero_()
        x.zero_()
        assert plain(ctx.get_outputs()) == {"x": [[-1, 1]], "y": [[-2, 2]], "before": [[-2]]}


def test_stacked_terms_mix_with_eager_ones_in_a_long_loop(compiler):
    model, inputs = Stack(4), [batch() for _ in range(90)]
    results = []
    for call in (compiler(model), model):
        with tx.ExtraContext(model) as ctx, torch.inference_mode():
            for x in inputs:
                call(x)
                tx.add_metric(model.layers[0], "size", x.mean(), weight=2)
            results.append((ctx.losses, ctx.get_metrics(), ctx.get_metrics(by_module=True)))
    close(*results)
    outputs = next(node for node in compiler.graphs[0].graph.nodes if node.op == "output")
    assert len(outputs.args[0]) == 3


def test_terms_recorded_with_and_without_gradients(compiler):
    def twice(x):
        with torch.no_grad():
            model(x)
        return model(x)

    model = Stack(3)
    with tx.ExtraContext(model) as ctx:
        compiler(twice)(batch())
        assert [term.requires_grad for term in ctx.losses["aux"]] == [False] * 3 + [True] * 3


def test_the_users_guards_on_torch_stay(compiler, monkeypatch):
    def body(self, x):
        tx.add_metric(self, "first", 1.0)
        return x * torch.users_setting

    model = Script(body)
    with tx.ExtraContext(model):
        for setting in (2, 3):
            monkeypatch.setattr(torch, "users_setting", setting, raising=False)
            assert compiler(model)(tensor(1)) == setting


def test_a_region_that_is_reused_by_hash_is_refused(compiler):
    if "reuse_hash_fn" not in inspect.signature(torch.compiler.nested_compile_region).parameters:
        pytest.skip("needs a newer torch")

    @torch.compiler.nested_compile_region(reuse_hash_fn=lambda self, x: 0)
    def body(self, x):
        tx.add_metric(self, "m", x.sum())
        return x + 1

    model = blocks(body, 2)
    with (
        pytest.raises(Exception, match=r"add_metric\('m'\).*reuse_hash_fn"),
        tx.ExtraContext(model),
    ):
        compiler(model)(batch())


def test_many_terms_in_one_graph():
    def body(self, x):
        for index in range(450):
            tx.add_loss(self, "z", x * index)

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(()))
        assert ctx.total_loss() == sum(range(450))


def test_threads_running_one_graph(compiler):
    model = blocks(lambda self, x: tx.add_metric(self, "n", x + 0, "sum"), 3)
    compiler.each(model, fullgraph=False)  # torch 2.13's check of it races between threads
    start = threading.Barrier(3)

    def work(index):
        start.wait()
        for _ in range(300):
            model[index](tensor(index + 1))

    with tx.ExtraContext(model) as ctx:
        model[0](tensor(0))
        run_threads(*[lambda index=index: work(index) for index in range(3)])
        assert plain(ctx.get_metrics(by_module=True)) == {"0/n": 300, "1/n": 600, "2/n": 900}
    assert compiler.count == 1 and "torchextractx.add_metric" in compiler.graphs[0].code


@pytest.mark.parametrize("gradients_on", [True, False])
def test_the_null_policy_needs_no_recompilation(compiler, gradients_on):
    def body(self, x):
        tx.get_context(self).add_loss("z", x.sum())
        return x + tx.get_context(self).get("k", 1)

    model, x = blocks(body, 3), batch()
    compiler.each(model)
    with torch.set_grad_enabled(gradients_on):
        with pytest.warns(UserWarning, match=r"No active ExtraContext. add_loss\('z'\)") as caught:
            close(model(model(x)), x + 6)
        line = body.__code__.co_firstlineno + 1
        assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)] * 3
        tx.configure_null_context_behavior("raise")
        with pytest.raises(RuntimeError, match="No active ExtraContext"):
            model(x)
        assert compiler.count == 1
        model.eval()(x)


def test_warnings_from_a_context_inside_the_graph(compiler):
    model = Stack()

    def step(x, weights):
        with tx.ExtraContext(model) as ctx:
            y = model(x)
            return y if weights is None else ctx.total_loss(weights)

    for weights, message in ((None, "'aux' were recorded but never"), ({"auks": 1}, "is 'aux'")):
        with pytest.warns(UserWarning, match=message) as caught:
            compiler(step)(batch(), weights)
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_bad_call_is_named(compiler, fullgraph):
    model = Script(lambda self, x: tx.add_loss(self, "z", x.sum(), 0.01))
    error = Exception if fullgraph else TypeError
    with pytest.raises(error, match="op must be a string"), tx.ExtraContext(model):
        compiler(model, fullgraph=fullgraph)(batch())


def test_mismatched_outputs_are_refused(compiler):
    model = Script(lambda self, x: tx.add_output(self, "o", x + 1))
    with pytest.raises(ValueError, match="shape mismatch"), tx.ExtraContext(model):
        for rows in (2, 3):
            compiler(model)(batch(rows))


def in_cond(model, x):
    return torch.cond(x.sum() > 0, lambda x: model(x) + 1, lambda x: x - 1, (x,))


def in_while_loop(model, x):
    from torch._higher_order_ops import while_loop

    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, model(x) + 1), (tensor(0), x))[1]


def in_vmap(model, x):
    return torch.vmap(model)(x)


@pytest.mark.parametrize("run", [in_cond, in_while_loop, in_vmap])
@pytest.mark.parametrize("fullgraph", [None, False, True])
def test_what_cannot_be_carried_is_refused_by_name(compiler, run, fullgraph):
    def body(self, x):
        tx.add_loss(self, "z", x.sum())
        return x * 2

    model, x = Script(body).eval(), torch.ones(2, 3)
    call = run if fullgraph is None else compiler(run, fullgraph=fullgraph)
    assert call(model, x).shape == x.shape  # without a context there is nothing to lose
    refusal = r"add_loss\('z'\) cannot reach its ExtraContext.*(outside|with_extras)"
    with pytest.raises(Exception, match=refusal), tx.ExtraContext(model):
        call(model, x)
