"""Checkpoints around compiled blocks and inside graphs."""

import pytest
from torch.utils.checkpoint import checkpoint

from tests.helpers.recompute import Relay, relay_gradients
from tests.models import Stack, check_step, close, with_twin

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


@either_backward
def test_compiled_blocks_in_reentrant_checkpoints_get_exact_gradients(compiler, backward_inside):
    model, twin = with_twin(Stack(12, reentrant=True))
    compiler.each(model.layers)
    for forwards in (1, 2):
        check_step(model, twin, forwards=forwards, backward_inside=backward_inside)
    assert compiler.count == 2  # one for the first pass, without gradients
