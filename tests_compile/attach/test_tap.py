"""Taps, injection and layer logging in compiled models."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.attach import Logs, check_injected_step, check_tapped_step, energy, foreign_model
from tests.models import Stack, batch, close, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


def test_24_blocks_tapped_and_compiled_one_by_one_share_a_graph(compiler):
    model, twin = with_twin(foreign_model(24))
    for block in model:
        tx.tap(block, "inner", losses={"e": energy})
        tx.tap(block, "", metrics={"whole": energy})
    compiler.each(model)
    check_tapped_step(model, twin, model)
    assert compiler.count == 1


def test_a_tapped_block_does_not_reuse_a_plain_blocks_graph(compiler):
    model, twin = with_twin(foreign_model(4))
    tx.tap(model, "[13].inner", losses={"e": energy})
    compiler.each(model)
    check_tapped_step(model, twin, model, tapped={1, 3})


@pytest.mark.parametrize("whole", [True, False])
def test_a_late_tap_fires_and_a_removed_one_stops(compiler, whole):
    model, twin = with_twin(foreign_model())
    call = compiler(model) if whole else compiler.each(model) or model
    check_tapped_step(model, twin, call, tapped=())
    with tx.tap(call, "*.inner", losses={"e": energy}):
        check_tapped_step(model, twin, call)
    check_tapped_step(model, twin, call, tapped=())
    with tx.tap(call, "", metrics={"root": energy}), tx.ExtraContext(call) as ctx:
        y = call(batch())
        close(ctx.get_metrics(), {"root": y.square().mean()})


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize("inside_graph", [True, False])
def test_taps_under_a_checkpoint(compiler, backward_inside, inside_graph):
    model, twin = with_twin(foreign_model())
    tx.tap(model, "*.inner", losses={"e": energy})

    def call(x):
        return checkpoint(model, x, use_reentrant=False)

    call = compiler(call) if inside_graph else compiler.each(model) or call
    check_tapped_step(model, twin, call, backward_inside=backward_inside)
    assert compiler.count == 1


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_injection_into_compiled_blocks(compiler, reentrant):
    model, twin = with_twin(Stack(3, reentrant=reentrant))
    compiler.each(model.layers)
    for layer in model.layers:
        tx.inject_losses(layer, {"aux": 0.5})
    for _ in range(2):
        check_injected_step(model, twin)
    assert compiler.count <= 2  # a reentrant first pass runs without gradients


@pytest.mark.parametrize("first", ["inject", "compile"])
def test_injection_into_a_compiled_model(compiler, first):
    model, twin = with_twin(Stack())
    if first == "inject":
        tx.inject_losses(model, {"aux": 0.5})
    compiled = compiler(model)
    if first == "compile":
        tx.inject_losses(compiled, {"aux": 0.5})
    for _ in range(2):
        check_injected_step(model, twin, compiled)
    assert compiler.count == 1


def test_injection_inside_a_graph_breaks_it_or_says_so(compiler):
    model, twin = with_twin(Stack())
    for layer in model.layers:
        tx.inject_losses(layer, {"aux": 0.5})
    with pytest.raises(Exception, match="inject_losses runs between graphs"):
        compiler(model)(batch())
    torch._dynamo.reset()
    check_injected_step(model, twin, compiler(model, fullgraph=False))


@pytest.mark.parametrize("checkpointed", [True, False])
def test_layer_logging_shares_a_graph_from_step_to_step(compiler, checkpointed):
    model, twin = with_twin(nn.Sequential(*[Logs() for _ in range(12)]))
    for layer in (*model, *twin):
        layer.activate_logging()
    if checkpointed:
        call = compiler(lambda x: checkpoint(model, x, use_reentrant=False))
    else:
        call = compiler.each(model) or model
    for _ in range(3):
        x = batch(requires_grad=True)
        with tx.ExtraContext(model) as ours, tx.ExtraContext(twin) as theirs:
            (call(x) + twin(x)).sum().backward()
            close(ours.get_metrics(by_module=True), theirs.get_metrics(by_module=True))
        close([layer.log_dict for layer in model], [layer.log_dict for layer in twin])
    assert compiler.count == 1


def test_logging_that_is_off_adds_no_node_and_can_be_switched_on(compiler):
    layer = Logs()
    compiled = compiler(layer)
    compiled(batch())
    assert [node.target for node in compiler.graphs[0].graph.nodes][1:-1] == ["sin"]
    layer.activate_logging()
    compiled(torch.ones(4, 6))
    assert layer.log_dict == {"mean_x": 1, "std_x": 0, "abs-max_x": 1, "scale": 2}
