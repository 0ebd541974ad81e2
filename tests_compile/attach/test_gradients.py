"""A tap's gradient in compiled code is that of `retain_grad()` in eager code."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.observed import (
    CHECKPOINTS,
    LAYOUTS,
    Inner,
    check_tapped_gradients,
    dtensor_gradients,
    layers,
    retained,
    router,
)
from tests.helpers.threads import run_threads
from tests.models import Script, batch, close

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.mark.parametrize("part", ["whole", "module"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(compiler, layout, part):
    model, twin = layers(layout)
    tx.tap(model, Inner, gradients="h")
    compiler.each([outer.inner for outer in model] if part == "module" else [])
    for _ in range(2):
        check_tapped_gradients(model, twin, compiler(model) if part == "whole" else model)
    assert compiler.count == 1


@pytest.mark.parametrize("layout", ["used inside and outside", "a constant gradient"])
def test_under_inductor(inductor, layout):
    model, twin = layers(layout, "non-reentrant")
    tx.tap(model, Inner, gradients="h")
    check_tapped_gradients(model, twin, inductor(model))


@pytest.mark.parametrize("place", ["in the graph", "around the graph"])
@pytest.mark.parametrize("kind", list(CHECKPOINTS)[1:])
def test_checkpoints(compiler, kind, place):
    model, twin = layers("used inside and outside", kind)
    tx.tap(model, Inner, gradients="h")
    compiler.each(model if place == "in the graph" else [outer.inner for outer in model])
    for _ in range(2):
        check_tapped_gradients(model, twin)
    assert compiler.count <= (2 if kind == "reentrant" else 1)


def test_a_backend_that_runs_the_graph_as_it_is():
    model, twin = layers("a view changed in place")
    tx.tap(model, Inner, gradients="h")
    check_tapped_gradients(model, twin, torch.compile(model, backend="eager", fullgraph=True))


def test_a_nested_region(compiler):
    model, twin = layers("used inside and outside")
    tx.tap(model, Inner, gradients="h")
    region = torch.compiler.nested_compile_region(lambda outer, x: outer(x))
    check_tapped_gradients(model, twin, compiler(lambda x: region(model[1], region(model[0], x))))


def test_dtensors(ranks):
    ranks(dtensor_gradients, "aot_eager")


@pytest.mark.parametrize("forward", ["eager", "compiled"])
@pytest.mark.parametrize("layout", ["used inside and outside", "changed in place"])
def test_compiled_autograd(compiler, layout, forward):
    def backward(loss):
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()

    model, twin = layers(layout)
    tx.tap(model, Inner, gradients="h")
    compiler.each(model if forward == "compiled" else [])
    for _ in range(3):
        check_tapped_gradients(model, twin, backward=backward)
    assert compiler.count == (2 if forward == "compiled" else 1)


@pytest.mark.parametrize("same", [lambda x: x, torch.Tensor.contiguous], ids=["bare", "no-op"])
def test_an_input_of_the_graph_has_its_uses_outside_too(compiler, same):
    model, x = Script(lambda self, x: x.sin()), batch(requires_grad=True)
    tx.tap(model, "", gradients={"x": lambda module, args, y: same(args[0])})
    with tx.ExtraContext(model) as ctx:
        h = 2 * x
        (compiler(model)(h) + 3 * h).sum().backward()
        close(ctx.get_gradients(), {"x": [h.cos() + 3]})


def test_an_input_that_the_graph_then_changes_is_refused(compiler):
    model = nn.ReLU(inplace=True)
    inner = Script(lambda self, x: x.sin())
    tx.tap(inner, "", gradients={"x": lambda module, args, y: args[0]})
    call = compiler(lambda x: inner(x).detach() + model(x))
    with tx.ExtraContext(inner) as ctx:
        call(2 * batch(requires_grad=True)).sum().backward()
        with pytest.raises(RuntimeError, match="'x' cannot be seen whole"):
            ctx.get_gradients()


def test_a_tap_outside_the_graph_that_used_its_tensor_is_refused(compiler):
    model = Inner(compiler(router))
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        torch.mul(*model(batch())).sum().backward()
        with pytest.raises(RuntimeError, match="cannot be seen whole: a compiled graph"):
            ctx.get_gradients()


@pytest.mark.parametrize("of", ["a hidden tensor", "a result", "an activation", "a leaf"])
def test_a_view_that_the_graph_used_and_returned_is_refused(compiler, of):
    def function(x):
        base = x if of in ("an activation", "a leaf") else x.tanh()
        view = base.t()
        return view, base if of == "a result" else view[0], view.exp()

    compiled = compiler(function)
    model = Script(lambda self, x: compiled(x if of == "a leaf" else 2 * x))
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        sum(y.sum() for y in model(batch(requires_grad=True))).backward()
        with pytest.raises(RuntimeError, match="cannot be seen whole: a compiled graph"):
            ctx.get_gradients()


def test_a_view_that_eager_code_takes_of_a_result_is_exact(compiler):
    compiled = compiler(lambda x: (x.tanh(), x.exp()))
    model = Script(lambda self, x: compiled(x)[0].t())
    with tx.tap(model, "", gradients="h"), tx.ExtraContext(model) as ctx:
        y = model(batch(requires_grad=True))
        y.sin().sum().backward()
        close(ctx.get_gradients(), {"h": [y.cos()]})


def test_a_penalty_on_a_compiled_gradient_is_refused(compiler):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), batch(requires_grad=True)
    with tx.tap(model, "0", gradients="h"), tx.ExtraContext(model) as ctx:
        with torch._functorch.config.patch(donated_buffer=False):
            y = compiler(model)(x)
            torch.autograd.grad(y.sum(), x, create_graph=True)
        (gradient,) = ctx.get_gradients()["h"]
    close(gradient, 1 - y.square())
    with pytest.raises(RuntimeError, match="'h' came from a compiled backward"):
        gradient.square().sum().backward()


def test_a_batched_backward_is_refused():
    model, x = nn.Sequential(nn.Linear(6, 2), nn.Tanh()), torch.randn(6, requires_grad=True)
    with tx.tap(model, "0", gradients="h"), tx.ExtraContext(model) as ctx:
        y = torch.compile(model, backend="aot_eager")(x)
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
        with pytest.raises(RuntimeError, match="'h' cannot be seen whole: it came from a batched"):
            ctx.get_gradients()


@pytest.mark.parametrize("hook", ["tensor", "module"])
def test_a_metric_from_a_gradient_hook(compiler, hook):
    def body(self, x):
        y = self.linear(x)
        if hook == "tensor":
            y.register_hook(lambda gradient: tx.add_metric(self, "norm", gradient.norm()))
        return 2 * y

    model, x = Script(body, linear=nn.Linear(6, 1)), batch(requires_grad=True)
    if hook == "module":
        model.linear.register_full_backward_hook(
            lambda module, _, given: tx.add_metric(module, "norm", given[0].norm())
        )
    with tx.ExtraContext(model) as ctx:
        if hook == "tensor":
            with pytest.raises(Exception, match=r"add_metric\('norm'\) cannot reach"):
                compiler(model)(x)
        compiler(model, fullgraph=False)(x).sum().backward()
        assert ctx.get_metrics() == {"norm": 4}


def test_threads_get_their_own_gradients(compiler):
    model, results, turn = nn.Identity(), {}, threading.Barrier(2, timeout=20)
    call = compiler(lambda x: tx.watch(model, "x", x).square(), fullgraph=False)

    def work(size):
        turn.wait()
        results[size] = [call(torch.full((), float(size))) for _ in range(100)]

    with tx.ExtraContext(model) as ctx:
        call(torch.ones(()))
        ctx.clear()
        run_threads(lambda: work(1), lambda: work(2))
        sum(results[1] + results[2]).backward()
        assert sorted(ctx.get_gradients()["x"]) == [2] * 100 + [4] * 100


def test_pop_outputs_in_a_graph(compiler):
    model = Script(lambda self, x: tx.add_output(self, "h", x))

    def step(ctx, x):
        model(x)
        first = ctx.pop_outputs()
        model(2 * x)
        return first, ctx.get_outputs()

    with tx.ExtraContext(model) as ctx:
        x = batch()
        model(-x)
        close(compiler(step)(ctx, x), ({"h": torch.stack([-x, x])}, {"h": 2 * x[None]}))
        close(ctx.get_outputs(), {"h": 2 * x[None]})


def tiny(family):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=2)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2, use_cache=False)
    if family == "DeepseekV3":
        sizes |= dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
        sizes |= dict(first_k_dense_replace=0, moe_intermediate_size=8, kv_lora_rank=8)
        sizes |= dict(q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
    options = {} if family == "Llama" else {"experts_implementation": "batched_mm"}
    config = getattr(transformers, f"{family}Config")(initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", **options
    )


def nth(index, output):
    return output[index] if isinstance(output, tuple) else output


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("family", "part", "index"),
    [("Mixtral", "mlp.gate", 0), ("DeepseekV3", "mlp.gate", 0), ("Llama", "self_attn", 1)],
)
def test_routers_and_attention_weights(compiler, family, part, index, compiled):
    model, tokens = tiny(family), torch.randint(16, (2, 5))
    twin, paths = copy.deepcopy(model), [f"model.layers.{layer}.{part}" for layer in range(2)]
    seen = retained(twin, paths, functools.partial(nth, index))
    twin(tokens, labels=tokens).loss.backward()
    expected = [outputs[0].grad for outputs in seen.values()]
    assert all(gradient.norm() > 1e-3 for gradient in expected)
    tx.tap(model, paths, gradients={"h": lambda m, a, y: y[1]} if index else "h")
    compiler.each(model.model.layers if compiled else [])
    with tx.ExtraContext(model) as ctx:
        model(tokens, labels=tokens).loss.backward()
        close(ctx.get_gradients()["h"], expected)
    assert compiler.count == compiled
