"""Checkpoints around compiled blocks and inside graphs."""

import pytest
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.recompute import Relay, relay_gradients
from tests.models import Stack, batch, check_step, close, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


either_backward = pytest.mark.parametrize("backward_inside", [True, False])


@either_backward
def test_inductor_blocks_share_a_graph_inside_eager_checkpoints(inductor, backward_inside):
    model, twin = with_twin(Stack(24, reentrant=False))
    inductor.each(model.layers)
    for _ in range(2):
        check_step(model, twin, backward_inside=backward_inside)
    assert inductor.count == 1


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("nested", [False, True])
def test_checkpoints_inside_the_graph(compiler, reentrant, nested):
    model, twin = with_twin(Stack(reentrant=reentrant))
    call = (lambda x: checkpoint(model, x, use_reentrant=False)) if nested else model
    compiled = compiler(call)
    for backward_inside in (True, False):
        check_step(model, twin, compiled, backward_inside=backward_inside)
    assert compiler.count == 1


@either_backward
@pytest.mark.parametrize("inside_graph", [True, False])
def test_shared_objects_under_checkpoints(compiler, backward_inside, inside_graph):
    model, twin = with_twin(Stack(3, Relay))
    model.reentrant = False
    compiler.each([model] if inside_graph else model.layers)
    close(relay_gradients(model, model, backward_inside), relay_gradients(twin, twin, True))


def test_a_compiled_block_in_a_reentrant_checkpoint_is_refused(compiler):
    model = Stack(reentrant=True)
    compiler.each(model.layers)
    with pytest.raises(RuntimeError, match=r"'aux'.*use_reentrant"), tx.ExtraContext(model):
        model(batch(requires_grad=True))
