import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.attach import check_injected_step
from tests.models import Layer, Script, Stack, batch, close, gradients, with_twin


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("where", ["model", "layers", "both"])
def test_gradients_match_the_twin(where, reentrant, backward_inside):
    model, twin = with_twin(Stack(reentrant=reentrant))
    targets = {"model": [model], "layers": model.layers, "both": [model, model.layers[0]]}
    for module in targets[where]:
        tx.inject_losses(module, {"aux": 0.5})
    check_injected_step(model, twin, backward_inside=backward_inside)


@pytest.mark.parametrize("scale", [8, torch.tensor([8.0]), lambda: 8.0])
def test_scale(scale):
    model, twin = with_twin(Stack())
    tx.inject_losses(model, {"aux": torch.tensor(0.5)}, scale)
    check_injected_step(model, twin, factor=8)


@pytest.mark.needs_torch(2, 3, reason="older releases have no scaler for the CPU")
def test_a_grad_scaler_whose_factor_grows():
    model, twin = with_twin(Stack())
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, twin))
    tx.configure_null_context_behavior("silent")
    tx.inject_losses(model, scale=scaler.get_scale)
    for x in [batch(), batch(), batch()]:
        model.zero_grad()
        scaler.scale(model(x).mean()).backward()
        scaler.step(ours)
        scaler.update()
        twin.zero_grad()
        y, aux, _ = twin.terms(x)
        (y.mean() + aux).backward()
        theirs.step()
    close(model.state_dict(), twin.state_dict())


def test_any_of_several_outputs_carries_the_gradient_once():
    def body(self, x):
        tx.add_loss(self, "z", self.linear.weight.sum())
        return {"frozen": x, "pair": (x * 2, None, x.long())}

    model = Script(body, linear=nn.Linear(6, 1))
    with tx.inject_losses(model, scale=3):
        model(batch())["pair"][0].mul_(2).sum().backward()
        output = model(batch())
        (output["frozen"] + output["pair"][0]).sum().backward()
    close(model.linear.weight.grad, torch.full((1, 6), 6.0))
    assert "forward" not in vars(model)


def test_shared_objects_hooks_and_taps_pass_through():
    def body(self, x):
        ctx = tx.get_context(self)
        ctx.put("out", ctx["in"] + 1)
        ctx.add_hook("h", print)
        return x * self.linear.bias

    model = Script(body, linear=nn.Linear(6, 1))
    tx.inject_losses(model)
    tx.tap(model, "", losses={"late": lambda module, args, y: module.linear.weight.sum()})
    with tx.ExtraContext(model) as ctx:
        ctx.put("in", 1)
        model(batch()).sum().backward()
        assert (ctx["out"], ctx.hooks) == (2, {"h": [print]})
    close(model.linear.weight.grad, torch.ones(1, 6))


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("kept", [True, False])
def test_a_gradient_that_never_arrives_is_reported(reentrant, kept):
    model = Stack(1, reentrant=reentrant)
    with pytest.warns(UserWarning, match="'aux' got no gradient.*Layer") as caught:  # noqa: SIM117
        with tx.inject_losses(model.layers[0]), tx.ExtraContext(model):
            outputs = [model(batch(requires_grad=True))]
            if not kept:
                outputs.clear()
                assert len(caught) == 1
    assert len(caught) == 1


def test_evaluation_reports_nothing():
    model = Stack()
    with tx.inject_losses(model), tx.ExtraContext(model) as ctx, torch.no_grad():
        model(batch())
        assert len(ctx.losses["aux"]) == 2


def test_bad_input():
    layer = Layer()
    with pytest.raises(TypeError, match="scale"):
        tx.inject_losses(layer, scale="2")
    with pytest.raises(TypeError, match="weights"):
        tx.inject_losses(layer, 0.1)
    with pytest.raises(ValueError, match="ModuleList has none"):
        tx.inject_losses(nn.ModuleList([layer]))
    with tx.inject_losses(layer), pytest.raises(ValueError, match="already injected"):
        tx.inject_losses(layer)
    silent = Script(lambda self, x: tx.add_loss(self, "z", x.sum()))
    with tx.inject_losses(silent), pytest.raises(RuntimeError, match=r"\['z'\] cannot be injected"):
        silent(batch(requires_grad=True))


@dataclasses.dataclass(frozen=True)
class Result:
    label: str
    parts: dict


def test_the_output_may_be_a_plain_dataclass():
    model, twin = with_twin(Script(lambda m, x: Result("y", {"y": m.inner(x)}), inner=Layer()))
    x = batch()
    with tx.inject_losses(model), tx.ExtraContext(model):
        model(x).parts["y"].sum().backward()
    y, aux, _ = twin.inner.terms(x)
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))


def penalised(run, x):
    y, aux = run(x)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (y.sum() + slope.square().sum() + aux).backward()
    return slope


@pytest.mark.parametrize("first", [lambda x: x, torch.sin], ids=["a leaf", "an activation"])
def test_a_gradient_penalty_is_that_of_the_output_alone(first):
    (model, twin), x = with_twin(Layer()), batch(requires_grad=True)
    with tx.inject_losses(model), tx.ExtraContext(model):
        slope = penalised(lambda x: (model(x), 0), first(x))
    close(slope, penalised(lambda x: twin.terms(x)[:2], first(x)))
    close(gradients(model), gradients(twin))


def test_a_pass_for_an_input_alone_gets_no_injected_gradient_and_says_so():
    model, x = Layer(), batch(requires_grad=True)
    told = pytest.warns(UserWarning, match="only to get the gradient of an input")
    with told, tx.inject_losses(model), tx.ExtraContext(model):
        (saliency,) = torch.autograd.grad(model(x).sum(), x)
    close(saliency, torch.autograd.grad(model.terms(x)[0].sum(), x)[0])


@pytest.mark.parametrize("way", ["parameters", "inputs=", "leaves", "fast weights"])
def test_a_pass_that_asks_for_weights_gets_it(way):
    model, x = Layer(), batch()
    y, aux, _ = model.terms(x)
    expected = torch.autograd.grad(y.sum() + aux, list(model.parameters()))
    swap = {"leaves": lambda p: p.detach().requires_grad_(), "fast weights": torch.clone}
    weights = {name: swap.get(way, lambda p: p)(p) for name, p in model.named_parameters()}
    with tx.inject_losses(model), tx.ExtraContext(model):
        loss = torch.func.functional_call(model, weights, x).sum()
        if way == "inputs=":
            loss.backward(inputs=list(weights.values()))
            close(gradients(model), expected)
        else:
            close(torch.autograd.grad(loss, list(weights.values()), create_graph=True), expected)


STARTS = {
    "divided": lambda loss, model: (loss / 4).backward(),
    "cast": lambda loss, model: (loss * torch.tensor(0.25)).double().backward(),
    "listed": lambda loss, model: torch.autograd.backward([loss * 0.25]),
    "given a gradient": lambda loss, model: loss.backward(torch.tensor(0.25)),
    "grad": lambda loss, model: torch.autograd.grad(loss / 4, model.layers[0].mix.weight),
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_factor_on_the_main_loss_needs_a_stated_scale(start):
    model, twin = with_twin(Stack())
    with tx.inject_losses(model), tx.ExtraContext(model):
        loss = model(batch()).mean()
        with pytest.raises(RuntimeError, match=r"multiplied or divided loss.*scale="):
            start(loss, model)
    model.zero_grad()
    with tx.inject_losses(model, {"aux": 0.5}, scale=0.25):
        check_injected_step(model, twin, factor=0.25)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_handle_goes_with_a_copy_of_the_model(duplicate):
    model = Stack()
    model.handle = tx.inject_losses(model)
    other = duplicate(model)
    other.handle.remove()
    assert (len(tx.taps(model)), len(tx.taps(other))) == (1, 0)


class Labelled(dict):
    def __init__(self, label, y):
        super().__init__(y=y)
        self.label, self.y = label, y


def test_an_output_object_keeps_its_class_and_attributes():
    model = Script(lambda self, x: Labelled("a", self.inner(x)), inner=Stack())
    twin, x = copy.deepcopy(model.inner), batch()
    with tx.inject_losses(model), tx.ExtraContext(model):
        output = model(x)
        output.y.sum().backward()
    assert type(output) is Labelled and output.label == "a" and output.y is output["y"]
    y, aux, _ = twin.terms(x)
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))
