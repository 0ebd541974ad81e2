"""Checkpoints around compiled blocks and inside graphs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers import reruns
from tests.helpers.recompute import Relay, check_scenes, relay_gradients
from tests.models import Layer, Script, Stack, batch, check_step, close, gradients, with_twin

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


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("open", "none"),
        ("none", "open"),
        ("paused", "open"),
        ("open", "paused"),
        ("ignoring", "open"),
    ],
)
def test_a_compiled_block_finds_the_context_of_its_first_pass(compiler, first, second, reentrant):
    check_scenes(first, second, reentrant, compiler)


def test_a_tensor_that_a_compiled_block_shares_from_a_reentrant_checkpoint(compiler):
    def body(self, x):
        tx.get_context(self)["skip"] = self.layer.critic(x)
        return self.layer.mix(x)

    (model, twin), x = with_twin(Script(body, layer=Layer())), batch(requires_grad=True)
    with tx.ExtraContext(model) as ours, tx.ExtraContext(twin) as theirs:
        y = checkpoint(compiler(model), x, use_reentrant=True) * ours["skip"]
        (y + twin(x) * theirs["skip"]).sum().backward()
    close(gradients(model), gradients(twin))


def test_is_recomputing_is_right_or_refused(compiler):
    seen, x = [], batch(requires_grad=True)

    def forward(x):
        seen.append(tx.is_recomputing())
        return x.sin()

    def step(x):
        return checkpoint(forward, x, use_reentrant=False)

    with pytest.raises(Exception, match=r"is_recomputing\(\) cannot be part of a graph"):
        compiler(step)(x)
    torch._dynamo.reset()
    compiler(step, fullgraph=False)(x).sum().backward()
    assert seen == [False, True]


class Remembering(nn.Linear):
    def forward(self, x):
        ctx = tx.get_context(self)
        y = super().forward(x) * ctx.get("gain", 1.0)
        ctx.get("seen", []).append(y.detach())
        tx.add_metric(self, "calls", 1, "sum")
        return y.sin()


def check_rerun(model, twin, wrap, backward=torch.Tensor.backward):
    x = batch(requires_grad=True)
    for net, run in ((model, wrap), (twin, reruns.plain)):
        with tx.ExtraContext(net) as ctx:
            ctx["gain"], ctx["seen"] = torch.tensor(2.0), []
            loss = run(net, x).sum()
            ctx["gain"] = torch.tensor(5.0)
            (backward if net is model else torch.Tensor.backward)(loss)
            assert (ctx.get_metrics()["calls"], len(ctx["seen"])) == (1, 1)
    close(gradients(model), gradients(twin))


def test_a_compiled_module_that_an_unknown_function_runs_again(compiler):
    model, twin = with_twin(Remembering(6, 6).eval())
    compiler.each([model])
    check_rerun(model, twin, reruns.Offloading.apply)
    with tx.ExtraContext(model) as ctx:
        ctx["gain"] = 2.0
        y = reruns.Offloading.apply(model, batch(requires_grad=True))
    with pytest.raises(RuntimeError, match="shared object 'gain'"):
        y.sum().backward()


def test_a_tensor_that_compiled_code_appends_is_reported(compiler):
    model = Script(lambda self, x: tx.get_context(self)["k"].append(x.cos()) or x.sin())
    with tx.ExtraContext(model) as ctx, pytest.raises(RuntimeError, match=r"put\('k'\) shares"):
        ctx["k"] = []
        reruns.reentrant(compiler(model), batch(requires_grad=True)).sum().backward()


def compiled_backward(loss):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("wrap", reruns.TORCH.values(), ids=reruns.TORCH)
def test_compiled_autograd_replays_a_checkpoint(wrap):
    check_rerun(*with_twin(Remembering(6, 6)), wrap, compiled_backward)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("feature", ["reentrant", "injection", "unknown function"])
def test_what_compiled_autograd_cannot_follow_is_refused(feature):
    model = Remembering(6, 6) if feature == "unknown function" else Stack(1)
    wraps = {"reentrant": reruns.reentrant, "unknown function": reruns.Offloading.apply}
    if feature == "injection":
        tx.inject_losses(model)
    with tx.ExtraContext(model) as ctx:
        loss = wraps.get(feature, reruns.plain)(model, batch(requires_grad=True)).sum()
        with pytest.raises(RuntimeError, match=r"'(aux|calls)'.*compiled autograd cannot follow"):
            compiled_backward(loss + ctx.total_loss())
