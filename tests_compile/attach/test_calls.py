"""Taps on the calls of torch functions, in compiled code."""

import copy

import pytest
import torch
import torch.nn.functional as F

import torchextractx as tx
from tests.helpers.calls import Transformer, check_call_taps
from tests.models import Script, batch, close

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.mark.parametrize(("around", "inside"), [(None, None), (False, None), (None, False)])
def test_whole(compiler, around, inside):
    check_call_taps(Transformer(around, inside), compiler)
    assert compiler.count == 1


@pytest.mark.parametrize("around", [None, False])
def test_like_blocks_share_a_graph(compiler, around):
    def prepare(model):
        compiler.each(model.blocks)
        return model

    check_call_taps(Transformer(around), prepare)
    assert compiler.count <= 2  # one with a context, and one for the last call without


def test_blocks_in_reentrant_checkpoints(compiler):
    def prepare(model):
        compiler.each(model.blocks)
        return model

    check_call_taps(Transformer(around=True), prepare)


def test_inductor(inductor):
    check_call_taps(Transformer(), inductor)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_child_of_an_eager_module_counts_once(backend):
    def prepare(model):
        for block in model.blocks:
            block.attention.compile(fullgraph=True, backend=backend)
        return model

    check_call_taps(Transformer(), prepare)


def test_a_graph_break_inside_the_module():
    def prepare(model):
        for block in model.blocks:
            block.attention.qkv.forward = torch.compiler.disable(block.attention.qkv.forward)
        return torch.compile(model, backend="aot_eager")

    check_call_taps(Transformer(), prepare)


def one(module, args, output):
    return torch.ones(())


def test_the_arithmetic_of_the_package_is_not_counted(compiler):
    def body(self, x):
        tx.add_metric(self, "number", 1.0)
        tx.add_stats(self, "x", x)
        return x + x

    model = Script(body)
    tx.tap(model, "", calls="add", metrics={"adds": one})
    with tx.ExtraContext(model) as ctx:
        compiler(model)(batch())
        assert ctx.get_metrics("sum") == {"number": 1, "adds": 1}


def branching(_, x):
    return torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x.sin(), (x,))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_in_a_branch_of_cond_is_not_missed_in_silence(compiler, compiled):
    model = Script(branching)
    tx.tap(model, "", calls="softmax", metrics={"calls": one})
    with tx.ExtraContext(model), pytest.raises(Exception, match=r"calls.*with_extras"):
        (compiler(model) if compiled else model)(torch.ones(2))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_in_a_branch_of_cond_can_be_replaced(compiler, compiled):
    model, x = Script(branching), torch.ones(2)
    with tx.tap(model, "", lambda module, args, y: 2 * y, calls="softmax"), tx.ExtraContext(model):
        close((compiler(model) if compiled else model)(x), 2 * x.softmax(0))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_attention_weights_of_llama(compiler, implementation):
    transformers = pytest.importorskip("transformers")

    def fused(module, args, kwargs, output):
        query, key, _ = args
        identity = torch.eye(key.shape[-2]).expand(*key.shape[:-2], -1, -1)
        return F.scaled_dot_product_attention(query, key, identity, **kwargs).detach()

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, use_cache=False, **sizes)
    model, tokens = transformers.LlamaModel(config), torch.randint(9, (2, 5))
    model.set_attn_implementation("eager")
    expected = torch.stack(copy.deepcopy(model)(tokens, output_attentions=True).attentions)
    model.set_attn_implementation(implementation)
    calls, read = {
        "eager": ("softmax", lambda module, args, kwargs, weights: weights.detach()),
        "sdpa": (F.scaled_dot_product_attention, fused),
    }[implementation]
    tx.tap(model, "*.self_attn", calls=calls, outputs={"weights": read}, with_kwargs=True)
    compiler.each(model.layers)
    with tx.ExtraContext(model) as ctx:
        model(tokens)
        close(ctx.get_outputs()["weights"], expected)
    assert compiler.count == 1
