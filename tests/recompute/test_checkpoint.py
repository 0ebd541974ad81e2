import contextlib

import pytest
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.recompute import Relay, relay_gradients
from tests.models import Stack, batch, check_step, close, gradients, with_twin

needs_replay = pytest.mark.needs_torch(2, 8, reason="older checkpoints cannot be seen")
either_backward = pytest.mark.parametrize("backward_inside", [True, False])


@either_backward
def test_recomputation_records_nothing_and_is_no_missing_context(backward_inside):
    tx.configure_null_context_behavior("raise")
    check_step(*with_twin(Stack(reentrant=False)), backward_inside=backward_inside)


@needs_replay
@either_backward
def test_selective_checkpointing_that_saves_every_result(backward_inside):
    from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

    def contexts():
        return create_selective_checkpoint_contexts(lambda *a, **k: CheckpointPolicy.MUST_SAVE)

    def call(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    model, twin = with_twin(Stack())
    check_step(model, twin, call, backward_inside=backward_inside)


@either_backward
@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=needs_replay)])
@pytest.mark.parametrize("nested", [False, True])
def test_recomputation_sees_the_shared_objects_of_its_first_pass(
    backward_inside, reentrant, nested
):
    model, twin = with_twin(Stack(3, Relay))
    model.reentrant = reentrant
    call = (lambda x: checkpoint(model, x, use_reentrant=reentrant)) if nested else model
    with contextlib.ExitStack() as stack:
        if nested and reentrant:  # torch warns that the inner inputs need no gradient
            stack.enter_context(pytest.warns(UserWarning, match="None of the inputs"))
        close(relay_gradients(model, call, backward_inside), relay_gradients(twin, twin, True))


def test_backward_inside_the_next_steps_context_leaves_it_empty():
    model = Stack(reentrant=False)
    with tx.ExtraContext(model) as ctx:
        total = model(batch()).sum() + ctx.total_loss()
    with tx.ExtraContext(model) as ctx:
        total.backward()
        assert ctx.get_losses() == {}
        assert all(tx.get_context(module) is ctx for module in model.modules())


def test_a_context_inside_a_checkpoint_records_in_both_passes():
    model, twin = with_twin(Stack())

    def step(x):
        with tx.ExtraContext(model) as ctx:
            return model(x).sum() + ctx.total_loss()

    for reentrant in (True, False):
        x = batch(requires_grad=True)
        checkpoint(step, x, use_reentrant=reentrant).backward()
        y, aux, _ = twin.terms(x)
        (y.sum() + aux).backward()
        close(gradients(model), gradients(twin))


def test_a_backward_hook_is_no_recomputation():
    model = Stack(reentrant=False)
    with tx.ExtraContext(model) as ctx:
        x = batch(requires_grad=True)
        x.register_hook(lambda gradient: ctx.add_metric("norm", gradient.norm()))
        (model(x).sum() + ctx.total_loss()).backward()
        close(ctx.get_metrics()["norm"], x.grad.norm())
