"""Hooks and watched gradients in compiled models."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.attach import (
    CONTAINERS,
    Block,
    check_against_hooks,
    check_container,
    check_everything,
    checkpointed_model,
    energy,
    foreign_model,
    hooked,
    inner_paths,
    tap_everything,
    tapped_and_hooked,
)
from tests.models import Script, batch, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_24_blocks_share_a_graph_whatever_the_steering_vector(compiler, reentrant):
    model, twin = checkpointed_model(reentrant, 24)
    tap_everything(model)
    compiler.each(model)
    for _ in range(2):
        check_everything(model, twin, model)
    assert compiler.count == (2 if reentrant else 1)  # that first pass has gradients off


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_whole_model_in_one_graph(compiler, reentrant):
    model, twin = checkpointed_model(reentrant)
    tap_everything(model)
    for _ in range(2):
        check_everything(model, twin, compiler(model))
    assert compiler.count == 1


def test_under_inductor(inductor):
    model, twin = checkpointed_model(False)
    tap_everything(model)
    check_everything(model, twin, inductor(model))


def test_batch_sizes_share_a_graph(compiler):
    model, twin = with_twin(foreign_model())
    tap_everything(model)
    compiler.each(model, dynamic=True)
    for rows in (3, 4, 5):
        check_everything(model, twin, model, rows)
    assert compiler.count == 1


def test_a_hook_that_breaks_the_graph(compiler):
    def hook(module, args, output):
        torch._dynamo.graph_break()

    model, twin = with_twin(foreign_model(12))
    tx.tap(model, "*.inner", hook)
    tap_everything(model)
    check_everything(model, twin, compiler(model, fullgraph=False))


def test_a_patched_activation_in_a_closure_recompiles_nothing(compiler):
    model, x, patch = foreign_model(), batch(), {}
    tx.tap(model, "0", lambda m, args, kwargs, output: patch["h"], with_kwargs=True)
    call = compiler(model)
    for _ in range(3):
        patch["h"] = batch()
        with tx.ExtraContext(model):
            close(call(x), model[1](patch["h"]))
    assert compiler.count == 1


@pytest.mark.parametrize("whole", [True, False])
def test_a_frozen_model_that_is_called_twice(compiler, whole):
    (model, twin), x = with_twin(foreign_model()), batch()
    seen = hooked(twin, inner_paths(twin))
    expected = torch.autograd.grad(twin(twin(x)).square().sum(), seen)
    tx.tap(model.requires_grad_(False), "*.inner", gradients="h")

    def twice(x):
        with torch.no_grad():
            model(x)
        return model(model(x))

    call = compiler(twice) if whole else compiler.each(model) or twice
    with tx.ExtraContext(model) as ctx:
        call(x).square().sum().backward()
        close(ctx.get_gradients(), {"h": list(expected)})


def test_watching_under_injection(compiler):
    (model, twin), x = with_twin(foreign_model()), batch(requires_grad=True)
    seen = hooked(twin, inner_paths(twin))
    expected = torch.autograd.grad(twin(x).sum() + sum(h.square().mean() for h in seen), seen)
    tx.tap(model, "*.inner", losses={"e": energy}, gradients="h")
    compiler.each(model)
    for block in model:
        tx.inject_losses(block)
    with tx.ExtraContext(model) as ctx:
        model(x).sum().backward()
        close(ctx.get_gradients(), {"h": list(expected)})
    assert compiler.count == 1


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_containers(compiler, container):
    check_container(*container, prepare=compiler)


def test_paused_and_ignored_functions_leave_no_node(compiler):
    model = nn.Sequential(nn.Identity())
    tx.tap(model, "0", lambda m, a, y: y.sin(), metrics={"m": lambda m, a, y: y.cos()})
    call = compiler(lambda x: model(x).tanh())
    with tx.ExtraContext(model, ignore="metric/m") as ctx:
        call(batch())
        with ctx.paused():
            call(batch())
    targets = [[n.target for n in g.graph.nodes][1:-1] for g in compiler.graphs]
    assert targets == [["sin", "tanh"], ["tanh"]]


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_after_the_handle_and_the_block(compiler, reentrant):
    def hook(module, args, output):
        return output.sin()

    (model, twin), x = checkpointed_model(reentrant), batch(requires_grad=True)
    seen = hooked(twin, inner_paths(twin), hook)
    (twin(x).mean() + sum(h.square().mean() for h in seen)).backward()
    compiler.each(model)
    with tx.tap(model, "*.inner", hook, losses={"e": energy}), tx.ExtraContext(model) as ctx:
        total = model(x).mean() + ctx.total_loss()
    total.backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_tap_added_between_forward_and_backward_is_refused(compiler, reentrant):
    (model, _), x = checkpointed_model(reentrant), batch(requires_grad=True)
    compiler.each(model)
    with tx.ExtraContext(model):
        y = model(x)
        with tx.tap(model, "*.inner", lambda module, args, output: 3 * output):
            model(x)  # its graph must not serve the recomputation
            with pytest.raises(Exception, match="between its checkpointed forward and the back"):
                y.sum().backward()


def test_blocks_with_a_wrapped_forward_share_a_graph(compiler):
    def wrap(module):
        inner = module.forward
        module.forward = lambda x: 2 * inner(x)

    model, twin, _ = tapped_and_hooked(foreign_model(12), "*.inner")
    for block in (*model, *twin):
        wrap(block.inner)
    compiler.each(model)
    for _ in range(2):
        check_against_hooks(model, twin, inner_paths(twin))
    assert compiler.count == 1


def test_a_context_in_the_graph_follows_a_swap(compiler):
    model, x = foreign_model(), batch()
    with tx.tap(model, "0.inner", outputs="h"):
        model[0].inner = nn.Sequential(model[0].inner, nn.Tanh())
        extras = compiler(tx.with_extras(model))(x)[1]
    close(extras.outputs, {"h": model[0].inner(x)[None]})


@pytest.mark.parametrize("context_in_graph", [True, False])
def test_a_checkpoint_around_the_whole_block(compiler, context_in_graph):
    (model, twin), x = with_twin(foreign_model()), batch(requires_grad=True)
    call = model if context_in_graph else compiler(model)

    def step(x):
        with tx.ExtraContext(model) as ctx:
            return call(x).sum() + ctx.total_loss()

    with tx.tap(model, "*.inner", losses={"e": energy}):
        checkpoint(compiler(step) if context_in_graph else step, x, use_reentrant=False).backward()
    seen = hooked(twin, inner_paths(twin))
    (twin(x).sum() + sum(h.square().mean() for h in seen)).backward()
    close(gradients(model), gradients(twin))


def test_a_shallow_copy_never_runs_as_its_original(compiler):
    model, x = Script(lambda self, x: x.sin()), batch()
    tx.tap(model, "", outputs="h")
    copied = copy.copy(model)
    copied.body = lambda self, x: x.cos()
    with pytest.raises(Exception, match="once before compiling"):
        compiler(lambda x: copied(x) + 1)(x)
    close(compiler(lambda x: copied(x) - 1, fullgraph=False)(x), x.cos() - 1)


def test_a_class_that_is_allowed_in_the_graph(compiler):
    @torch._dynamo.allow_in_graph
    class Allowed(Block):
        pass

    model, twin, _ = tapped_and_hooked(nn.Sequential(Allowed()), ["0", "0.inner"])
    x, compiled = batch(), compiler(model)
    check_against_hooks(model, twin, ["0", "0.inner"], lambda n: (compiled if n is model else n)(x))


def test_only_the_module_that_never_ran_is_named(compiler):
    model = Script(lambda self, x: self.used(x), used=Block(), unused=Block())
    handle = tx.tap(model, Block, lambda m, a, y: y.sin())
    with tx.ExtraContext(model):
        compiler(model)(batch())
    with pytest.warns(UserWarning, match="The tap on 'unused' never ran"):
        handle.remove()


def test_a_loss_without_a_context_is_reported_once(compiler):
    model, _, _ = tapped_and_hooked(foreign_model(), "*.inner")
    call = compiler(model)
    with pytest.warns(UserWarning, match="No active ExtraContext") as caught:
        call(call(batch()).detach())
    assert (len(caught), compiler.count) == (1, 1)
