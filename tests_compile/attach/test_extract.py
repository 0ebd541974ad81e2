"""`extract` under Dynamo and `torch.export`."""

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.attach import (
    Block,
    check_features,
    checkpointed_model,
    foreign_model,
    state_of,
)
from tests.models import Script, Stack, batch, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)

PATHS = ["0", "1.inner"]


def linears(graph_module):
    return sum("linear" in str(node.target) for node in graph_module.graph.nodes)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_extractor_in_one_graph(compiler, reentrant):
    model, twin = checkpointed_model(reentrant, 4)
    before, call = state_of(model), compiler(tx.extract(model, PATHS))
    for _ in range(2):
        model.zero_grad()
        expected = check_features(call, twin, PATHS)
        close(gradients(model), expected)
    assert compiler.count == 1 and state_of(model) == before
    assert reentrant is not None or linears(compiler.graphs[0]) == 2


def test_inductor_keeps_a_feature_apart_from_later_changes_in_place(inductor):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Identity()), batch()
    features = inductor(tx.extract(model, ["0", "1", "2"]))(x)
    features["2"].detach().zero_()
    close([features["0"], features["1"]], [model[0](x), model(x)])


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("where", ["{}", "{}.inner"])
def test_compiled_blocks(compiler, reentrant, where):
    model, twin = checkpointed_model(reentrant, 12)
    paths = [where.format(index) for index in range(11)]
    compiler.each(model)
    extractor = tx.extract(model, paths)
    for _ in range(2):
        model.zero_grad()
        expected = check_features(extractor, twin, paths)
        close(gradients(model), expected)
    assert compiler.count == 1
    x = batch(requires_grad=True)
    close(model(x), twin(x))


def test_a_model_that_was_compiled_and_run_before(compiler):
    model, twin = with_twin(foreign_model(3))
    compiled = compiler(model)
    compiled(batch(requires_grad=True))
    expected = check_features(tx.extract(compiled, PATHS), twin, PATHS)
    close(gradients(model)[:4], expected[:4])


def test_inside_a_larger_graph(compiler):
    model, twin = with_twin(foreign_model(3))
    first, second = tx.extract(model, "0"), tx.extract(model, "1.inner")

    def step(x):
        return first(x)["0"].sum() + second(x.sin())["1.inner"].sum() + model(x).sum()

    x = batch()
    compiler(step)(x).backward()
    (twin[0](x).sum() + twin[1].inner(twin[0](x.sin())).sum() + twin(x).sum()).backward()
    close(gradients(model), gradients(twin))


def test_graph_breaks(compiler):
    def body(self, x):
        torch._dynamo.graph_break()
        return x.sin()

    model, twin = with_twin(nn.Sequential(Block(), Script(body), Block(), Block()))
    before, call = state_of(model), compiler(tx.extract(model, ["0", "2"]), fullgraph=False)
    expected = check_features(call, twin, ["0", "2"])
    close(gradients(model), expected)
    count = compiler.count
    check_features(call, twin, ["0", "2"])
    assert compiler.count == count > 0 and state_of(model) == before


@pytest.mark.parametrize("whole", [True, False])
def test_an_open_context_gets_the_terms_before_the_stop(compiler, whole):
    model, x = Stack(3), batch()
    extractor = tx.extract(model, "layers.1" if whole else "layers.1.mix")
    call = compiler(extractor) if whole else compiler.each(model.layers) or extractor
    y, first, _ = model.layers[0].terms(x)
    with tx.ExtraContext(model) as ctx:
        call(x)
        close(ctx.total_loss(), first + model.layers[1].terms(y)[1] if whole else first)


def test_a_feature_comes_after_the_taps_whoever_owns_the_forward(compiler):
    model, x = foreign_model(), batch()
    tx.tap(model, "0", lambda module, args, output: 2 * output)
    model[0].forward = lambda x: x.sin()
    extras = compiler(tx.with_extras(tx.extract(model, "0")))(x)
    close(extras[0], {"0": 2 * x.sin()})


@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    model, x = foreign_model(4), batch()
    before, extractor = state_of(model), tx.extract(model, PATHS)
    rows = {"input": {0: torch.export.Dim("rows")}}
    program = torch.export.export(extractor, (x,), dynamic_shapes=rows, strict=strict)
    x = batch(7)
    close(program.module()(x), {"0": model[0](x), "1.inner": model[1].inner(model[0](x))})
    assert "torchextractx" not in program.graph_module.code
    program.graph.eliminate_dead_code()
    assert linears(program) == 2 and state_of(model) == before
