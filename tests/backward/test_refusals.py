"""Where per-sample gradients cannot be right, the user is told."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import needs_torchscript
from torchextractx.backward import BatchGrad, Variance, extend, extensions

from .oracle import Net, check, sample_losses


def backward(loss):
    with extensions(BatchGrad(), Variance()):
        loss.backward()


@pytest.mark.parametrize(
    ("layer", "strength"), [(lambda: nn.Linear(3, 3), 1e-9), (lambda: nn.PReLU(3), 1e-4)]
)
def test_a_weight_penalty_is_refused(layer, strength):
    model, x = nn.Sequential(layer(), nn.Linear(3, 2)), torch.randn(4, 3)
    loss = sample_losses(extend(model)(x)).sum() + strength * model[0].weight.square().sum()
    with pytest.raises(RuntimeError, match=r"'0.weight': .*would not sum"):
        backward(loss)
    assert not hasattr(model[0].weight, "grad_batch")


@pytest.mark.parametrize("autocast", [False, True])
def test_a_functional_use_of_a_childs_weight_is_refused(autocast):
    def forward(m, x):
        return nn.functional.linear(m.fc(x), m.fc.weight)

    model = extend(Net(forward, fc=nn.Linear(3, 3)).float())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(torch.randn(4, 3).float()).sum()
    with pytest.raises(RuntimeError, match=r"'fc.weight'.* would not sum"):
        backward(loss)


def test_a_gradient_penalty_is_refused():
    model, x = extend(nn.Sequential(nn.Linear(3, 3), nn.Tanh())), torch.randn(4, 3)
    loss = model(x.requires_grad_()).sum()
    with extensions(retain_graph=True):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"'0.weight'.* would not sum"):
        backward(loss + slope.square().sum())


def test_a_recorded_loss_that_bypasses_the_owners_output_is_refused():
    def forward(m, x):
        logits = x @ m.w
        tx.add_loss(m, "z", logits.square().mean())
        return logits.softmax(-1)

    model = extend(nn.Sequential(Net(forward, w=nn.Parameter(torch.randn(3, 2)))))
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match=r"'0.w'.* would not sum"):
        backward(sample_losses(model(torch.randn(4, 3))).sum() + ctx.get_losses()["z"])


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_in_training(affine):
    model = extend(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=affine)))
    with pytest.raises(RuntimeError, match=r"'1' \(BatchNorm1d\): batch norm.*eval"):
        backward(sample_losses(model(torch.randn(4, 3))).sum())
    assert model[0].weight.grad is not None and not hasattr(model[0].weight, "grad_batch")
    model.eval().zero_grad()
    check(model, torch.randn(4, 3))


def add_in_place(m, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        x += m.fc(x)  # autograd has a copy, and does not object
    return x


def counting(m, x):
    m.calls += 1
    return x * m.w * m.calls


def shared_between_reentrant_checkpoints(m, x):
    x = x.clone().requires_grad_()
    return checkpoint(m.fc, checkpoint(m.fc, x, use_reentrant=True), use_reentrant=True)


REFUSED = {
    r"'fc' \(Linear\): its output has shape \(12, 3\), without 4": lambda m, x: m.fc(x.view(-1, 3)),
    r"'table' \(Embedding\).*expand": lambda m, x: x + m.table(torch.arange(3)),
    r"'frequent' \(Embedding\): scale_grad": lambda m, x: m.frequent(x.gt(0).long()),
    r"'fc' \(Linear\): its input was changed in place": add_in_place,
    r"'fc.weight'.*no eager call": lambda m, x: m.fc.forward(x),
    r"'fc.weight'.*use_reentrant=False": shared_between_reentrant_checkpoints,
    r"'attention'.*batch_first=True": lambda m, x: m.attention(x, x, x)[0],
    r"'centre'.*depends on the other samples": lambda m, x: m.centre(m.fc(x)),
    r"'counter'.*another result when run again": lambda m, x: m.counter(x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_module(message):
    model = Net(
        REFUSED[message],
        fc=nn.Linear(3, 3),
        table=nn.Embedding(3, 3),
        frequent=nn.Embedding(2, 3, scale_grad_by_freq=True),
        attention=nn.MultiheadAttention(3, 1),
        centre=Net(lambda m, x: (x - x.mean(0)) * m.w, w=nn.Parameter(torch.randn(3))),
        counter=Net(counting, w=nn.Parameter(torch.randn(3)), calls=0),
    )
    with pytest.raises(RuntimeError, match=message):
        backward(extend(model)(torch.randn(4, 3, 3)).sin().sum())


def test_a_module_that_mixes_samples_of_the_data_itself():
    model = extend(Net(lambda m, x: (x * m.w).softmax(0), w=nn.Parameter(torch.randn(3))))
    with pytest.raises(RuntimeError, match="depends on the other samples"):
        backward(model(torch.randn(4, 3)).sin().sum())


def test_layers_that_disagree_about_the_batch():
    layers = extend(nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]))
    with pytest.raises(RuntimeError, match=r"'0' \(Linear\): it saw 4 samples, but module '1'"):
        backward(layers[1](layers[0](torch.randn(4, 3))[:2]).sum())


def test_an_unbatched_input():
    with pytest.raises(RuntimeError, match="no batch axis"):
        backward(extend(nn.Linear(3, 3))(torch.randn(3)).sum())


@needs_torchscript
def test_bad_models_are_left_as_they_were():
    with pytest.raises(TypeError, match=r"needs an nn\.Module"):
        extend(torch.ones(1))
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.trace(nn.Tanh(), torch.ones(2)))
    with pytest.raises(ValueError, match=r"module '1'.*TorchScript"):
        extend(model)
    assert not model._forward_hooks and not model[0]._forward_hooks
