"""Per-sample results follow a hook that changes a gradient, or the user is told."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx
from torchextractx.backward import BatchGrad, GradStats, extend, extensions

from .oracle import Net, assert_matches, check, everything, loop, sample_losses

LAYERS = {
    "formula": (lambda: nn.Linear(3, 3), (4, 3)),
    "formula-with-a-view": (lambda: nn.Linear(3, 3), (4, 2, 3)),
    "rerun": (lambda: nn.PReLU(3), (4, 3)),
}
each_layer = pytest.mark.parametrize(("layer", "shape"), LAYERS.values(), ids=LAYERS)


def reverse(grad):
    return -0.1 * grad


def on_tensor(module):
    module.register_forward_hook(lambda m, args, y: y.register_hook(reverse) and None)


def on_node(module):
    def hook(m, args, y):
        y.grad_fn.register_prehook(lambda grads: (reverse(grads[0]),))

    module.register_forward_hook(hook)


def before_module(module):
    module.register_full_backward_pre_hook(lambda m, grads: (reverse(grads[0]),))


def after_module(module):
    module.register_full_backward_hook(lambda m, grads, _: (reverse(grads[0]),))


@each_layer
@pytest.mark.parametrize("install", [on_tensor, on_node, before_module, after_module])
def test_a_hook_on_the_output_or_the_module(layer, shape, install):
    model = nn.Sequential(nn.Linear(3, 3), layer(), nn.Linear(3, 2))
    install(model[1])
    check(model, torch.randn(shape))


@pytest.mark.parametrize("shape", [(4, 3), (4, 2, 3)])
def test_a_hook_that_the_forward_puts_on_its_own_output(shape):
    def forward(m, x):
        y = x @ m.w
        y.register_hook(reverse)
        return y

    check(Net(forward, w=nn.Parameter(torch.randn(3, 3))), torch.randn(shape))


def test_grad_stats_sees_the_gradient_after_the_hook():
    model = extend(nn.Linear(3, 1))
    with tx.ExtraContext(model) as ctx, extensions(GradStats()):
        y = model(torch.randn(4, 3))
        y.register_hook(reverse)
        y.sum().backward()
        assert ctx.get_metrics()["grad_norm"].item() == pytest.approx(0.2)


def test_grad_stats_of_an_output_at_which_backward_stops():
    model = extend(nn.Linear(3, 1))
    with tx.ExtraContext(model) as ctx, extensions(GradStats()):
        y = model(torch.randn(4, 3))
        torch.autograd.grad(y.sum(), y)
        assert ctx.get_metrics()["grad_norm"].item() == pytest.approx(2)


@each_layer
@pytest.mark.parametrize("hook", [reverse, lambda grad: grad.mul_(2)], ids=["new", "in-place"])
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_that_changes_a_parameters_gradient_is_refused(layer, shape, hook, late):
    model, x = layer(), torch.randn(shape)
    rows = loop(model, sample_losses(model(x)))["weight"]
    if not late:
        model.weight.register_hook(hook)
    loss = sample_losses(extend(model)(x)).sum()
    if late:
        model.weight.register_hook(hook)
    with everything(), pytest.raises(RuntimeError, match=r"'weight': .*would not sum.*A hook"):
        loss.backward()
    assert_close(model.weight.grad, hook(rows.sum(0)))
    assert not hasattr(model.weight, "grad_batch")


@each_layer
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_hooks_that_only_look_are_no_problem(layer, shape):
    model, x, seen = layer(), torch.randn(shape), []
    expected = loop(model, sample_losses(model(x)))
    extend(model).weight.register_hook(seen.append)
    model.register_backward_hook(lambda *_: None)
    with everything():
        sample_losses(model(x)).sum().backward()
    assert_matches(model, expected)
    assert len(seen) == 1


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_style_module_hook_that_changes_the_weights_gradient_is_refused():
    model = extend(nn.Linear(3, 2))
    model.register_backward_hook(lambda m, grads, _: (*grads[:2], 2 * grads[2]))
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match=r"'weight': .*would not sum"):
        model(torch.randn(4, 3)).sum().backward()
