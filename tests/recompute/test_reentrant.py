"""What is recorded in the forward of an `autograd.Function` gets its gradient, or is reported."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import Layer, Script, Stack, batch, close, gradients, with_twin

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


class OtherLibrary(torch.autograd.Function):
    """A checkpoint of the shape that DeepSpeed's and Megatron's have."""

    @staticmethod
    def forward(ctx, run_function, x):
        ctx.run_function, ctx.x, ctx.random = run_function, x, torch.get_rng_state()
        ctx.on_gpu = torch.cuda.get_rng_state(x.device) if x.is_cuda else None
        results = [run_function(x)]
        return results[0]

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            torch.set_rng_state(ctx.random)
            if x.is_cuda:
                torch.cuda.set_rng_state(ctx.on_gpu, x.device)
            output = ctx.run_function(x)
        torch.autograd.backward(output, gradient)
        return None, x.grad


WRAPS = {
    "torch": reentrant,
    "other library": OtherLibrary.apply,
    "nested": lambda f, x: reentrant(lambda x: reentrant(f, x), x),
    "around non-reentrant": lambda f, x: reentrant(
        lambda x: checkpoint(f, x, use_reentrant=False), x
    ),
    "changed in place": lambda f, x: reentrant(f, x).mul_(1),
    "inside non-reentrant": pytest.param(
        lambda f, x: checkpoint(lambda x: reentrant(f, x), x, use_reentrant=False),
        marks=pytest.mark.needs_torch(2, 8),
    ),
}


class Noisy(Layer):
    def forward(self, x):
        y, aux, _ = self.terms(nn.functional.dropout(x, 0.2))
        for term in (aux, aux.sqrt(), aux.detach()):
            tx.add_loss(self, "aux", term, "mean")
        tx.add_output(self, "h", y.cos())
        return y


@pytest.mark.parametrize("objective", ["joint", "losses alone", "twice", "on another thread"])
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_any_objective_gets_its_exact_gradient(wrap, objective):
    def step(model, wrap):
        torch.manual_seed(1)
        x, built = batch(requires_grad=True), []
        with tx.ExtraContext(model) as ctx:
            y = x
            for layer in [*model.layers, model.layers[0]]:
                y = wrap(layer, y)

            def build():
                main = 0 if objective == "losses alone" else y.sin().sum()
                built.append(main + ctx.total_loss().square() * ctx.get_outputs()["h"].mean())

            thread = threading.Thread(target=build)
            (thread.start(), thread.join()) if objective == "on another thread" else build()
        if objective == "twice":
            built[0].backward(retain_graph=True)
        built[0].backward()
        return built[0], x.grad, gradients(model)

    model, twin = with_twin(Stack(2, Noisy))
    close(step(model, wrap), step(twin, lambda f, x: f(x)), atol=1e-4)


def test_evaluation_records_plain_values():
    model = Stack(1, reentrant=True)
    with tx.ExtraContext(model) as ctx, torch.no_grad():
        model(batch(requires_grad=True))
        with torch.enable_grad():
            assert not ctx.total_loss().requires_grad


def test_a_checkpoint_whose_output_cannot_be_found_refuses_backward():
    class Terse(OtherLibrary):
        @staticmethod
        def forward(ctx, run_function, x):
            ctx.run_function = run_function
            return run_function(x)

    model = nn.Sequential(Layer())
    with tx.ExtraContext(model) as ctx:
        Terse.apply(model, batch(requires_grad=True))
        with pytest.raises(RuntimeError, match=r"add_loss\('aux'\).*use_reentrant=False.*'0'"):
            ctx.total_loss().backward()


@pytest.mark.parametrize("first_pass", [True, False])
def test_a_loss_that_only_one_pass_records_is_reported(first_pass):
    def body(self, x):
        tx.add_metric(self, "m", 1.0)
        if torch.is_grad_enabled() != first_pass:
            tx.add_loss(self, "z", x.square().sum())
        return x * 2

    model = Script(body)
    report = pytest.raises(RuntimeError, match=r"'z'.*did not repeat")
    with tx.ExtraContext(model) as ctx:
        total = reentrant(model, batch(requires_grad=True)).sum() + ctx.total_loss()
    with report if first_pass else pytest.raises(RuntimeError, match="'z' was recorded only when"):
        total.backward()


def test_a_teacher_pass_inside_the_checkpoint_is_reported():
    def both(x):
        with torch.no_grad():
            model(x)
        return model(x)

    model = Layer()
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match=r"'aux'.*under no_grad"):
        (reentrant(both, batch(requires_grad=True)).sum() + ctx.total_loss()).backward()


class Encoder(Layer):
    pack = staticmethod(lambda skip: (skip, "label"))

    def forward(self, x):
        tx.get_context(self)["skip"] = self.pack(self.critic(x))
        return self.mix(x)


class Decoder(nn.Module):
    def forward(self, x):
        return (x * tx.get_context(self).pop("skip")[0]).sin()


@pytest.mark.parametrize("decoder_too", [True, False])
def test_a_shared_tensor_gets_its_gradient(decoder_too):
    (model, twin), x = with_twin(nn.Sequential(Encoder(), Decoder())), batch(requires_grad=True)
    with tx.ExtraContext(model), tx.ExtraContext(twin):
        hidden = reentrant(model[0], x)
        y = reentrant(model[1], hidden) if decoder_too else model[1](hidden)
        total = y.sum() + twin(x).sum()
    total.backward()
    close(gradients(model), gradients(twin))


def test_a_shared_tensor_whose_gradient_is_lost_is_reported():
    model = Encoder()
    with (
        pytest.raises(RuntimeError, match=r"put\('skip'\).*did not arrive"),
        tx.ExtraContext(model) as ctx,
    ):
        reentrant(model, batch(requires_grad=True))
        ctx["skip"][0].sum().backward()
        ctx.clear()
    model.pack = lambda skip: [skip]
    with (
        pytest.raises(RuntimeError, match=r"put\('skip'\).*key of its own"),
        tx.ExtraContext(model),
    ):
        reentrant(model, batch(requires_grad=True)).sum().backward()


def function_around(model, style):
    class Old(torch.autograd.Function):
        @staticmethod
        def forward(self, x):
            return model(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    class New(Old):
        forward = staticmethod(lambda x: model(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    return {"old": Old, "new": New}[style].apply


@pytest.mark.parametrize("style", ["old", "new"])
@pytest.mark.parametrize("method", ["add_loss", "add_output", "put"])
def test_any_other_function_reports_the_lost_gradient(style, method):
    def body(self, x):
        getattr(tx.get_context(self), method)("z", x.sum())
        return x * 2

    model, message = Script(body), rf"{method}\('z'\) ran in the forward of an autograd.Function"
    told = pytest.raises(RuntimeError, match=message)
    with tx.ExtraContext(model) as ctx, told:
        function_around(model, style)(batch(requires_grad=True))
        {**ctx.get_losses(), **ctx.get_outputs()}.get("z", ctx.get("z")).sum().backward()
    with tx.ExtraContext(model), torch.no_grad():  # evaluation loses nothing
        function_around(model, style)(batch(requires_grad=True))
