"""`with_extras` as the way out of `vmap`, `scan`, `cond` and an adjoint solver."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

import torchextractx as tx
from tests.models import Layer, Stack, batch, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


def scan(*args):
    from torch._higher_order_ops.scan import scan  # an old torch must be able to collect this file

    return scan(*args)


def stacked_gradients(layers):
    return [torch.stack(each) for each in zip(*map(gradients, layers), strict=True)]


def test_an_ensemble_under_vmap():
    members, x = [Layer() for _ in range(3)], batch()
    parameters, _ = stack_module_state(members)
    wrapped = tx.with_extras(copy.deepcopy(members[0]))

    def run(parameters):
        return functional_call(wrapped, {f"model.{k}": v for k, v in parameters.items()}, x)

    ys, extras = torch.func.vmap(run)(parameters)
    (ys.sum() + extras.losses["aux"].sum()).backward()
    expected = [member.terms(x) for member in members]
    sum(y.sum() + aux for y, aux, _ in expected).backward()
    close(extras.metrics["size"], torch.stack([size for _, _, size in expected]))
    close([p.grad for p in parameters.values()], stacked_gradients(members))
    assert not extras.metrics["size"].requires_grad


def test_layers_under_scan():
    model, x = Stack(3), batch(requires_grad=True)
    parameters, _ = stack_module_state(list(model.layers))
    wrapped = tx.with_extras(copy.deepcopy(model.layers[0]))

    def step(x, parameters):
        y, extras = functional_call(wrapped, parameters, x)
        return y, extras.losses["aux"]

    y, losses = scan(step, x, {f"model.{k}": v for k, v in parameters.items()})
    (y.sum() + losses.sum()).backward()
    expected, aux, _ = model.terms(x)
    (expected.sum() + aux).backward()
    close([p.grad for p in parameters.values()], stacked_gradients(model.layers))


@pytest.mark.parametrize("taken", [0, 1])
def test_branches_of_cond(taken):
    model, twin = with_twin(Stack())

    def branch(layer):
        wrapped = tx.with_extras(layer)

        def run(x):
            y, extras = wrapped(x)
            return y, extras.losses["aux"]

        return run

    x = batch()
    y, aux = torch.cond(torch.tensor(taken == 0), *map(branch, model.layers), (x,))
    (y.sum() + aux).backward()
    y, aux, _ = twin.layers[taken].terms(x)
    (y.sum() + aux).backward()
    close(gradients(model.layers[taken]), gradients(twin.layers[taken]))


@pytest.mark.parametrize("way", ["cond", "scan", "vmap"])
def test_the_error_inside_points_to_with_extras(way):
    layer, x = Layer(), batch()
    run = {
        "cond": lambda: torch.cond(torch.tensor(True), lambda x: layer(x), torch.sin, (x,)),
        "scan": lambda: scan(lambda x, n: (layer(x), n.clone()), x, torch.ones(2)),
        "vmap": lambda: torch.func.vmap(layer)(x),
    }[way]
    with tx.ExtraContext(layer), pytest.raises(Exception, match="with_extras"):
        run()


def test_a_tap_that_runs_only_inside_cond_is_not_called_idle():
    model, x = nn.Sequential(nn.Tanh()), batch()
    wrapped = tx.with_extras(model)

    def branch(x):
        return wrapped(x)[1].outputs["y"][0].clone()

    with tx.tap(model, "0", outputs="y"), tx.ExtraContext(model):
        close(torch.cond(torch.tensor(True), branch, torch.sin, (x,)), x.tanh())


@pytest.mark.parametrize("transform", ["jvp", "grad", "functionalize"])
def test_metrics_are_detached_under_a_transform(transform):
    model, x = nn.Linear(6, 6), batch()
    tx.tap(model, "", metrics={"mean": lambda module, args, y: y.mean()})
    with tx.ExtraContext(model) as ctx:
        if transform == "jvp":
            torch.func.jvp(model, (x,), (x,))
        else:
            getattr(torch.func, transform)(lambda x: model(x).sum())(x)
        metric = ctx.get_metrics()["mean"]
    assert not metric.requires_grad and metric.item() == pytest.approx(model(x).mean().item())


def test_a_loss_keeps_its_gradient_under_functionalize():
    (model, twin), x = with_twin(Layer()), batch()
    with tx.ExtraContext(model) as ctx:
        (torch.func.functionalize(model)(x).sum() + ctx.total_loss()).backward()
    y, aux, _ = twin.terms(x)
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("way", ["eager", "compiled", "exported", "symbolic"])
def test_by_module_keeps_the_modules_apart(compiler, way):
    model, x = Stack(), batch()
    wrapped = tx.with_extras(model, by_module=True)
    run = {
        "eager": copy.deepcopy,
        "compiled": compiler,
        "exported": lambda module: torch.export.export(module, (x,)).module(),
        "symbolic": torch.fx.symbolic_trace,
    }[way](wrapped)
    hidden, first, _ = model.layers[0].terms(x)
    second = model.layers[1].terms(hidden)[1]
    close(run(x)[1].losses, {"layers.0/aux": first, "layers.1/aux": second})
