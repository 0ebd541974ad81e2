"""Pauses, pops, the warnings and `gradient_report`, with compiled code."""

import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.helpers.accounting import Gate, check_gan, check_random_passes, check_report, filled
from tests.models import Stack, batch, close, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


def per_block(compiler):
    return lambda model: compiler.each(model.layers) or model


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(100, 106))
def test_random_passes_on_shared_graphs(compiler, seed):
    check_random_passes(seed, per_block(compiler))
    assert compiler.count <= 6  # paused or not, with gradients, and without for two kinds of input


@pytest.mark.parametrize("seed", range(200, 204))
def test_random_passes_compiled_whole(compiler, seed):
    check_random_passes(seed, compiler, checkpoints=(None, False))


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("whole", [True, False])
def test_a_gan_compiles_once_paused_and_once_not(compiler, whole, reentrant):
    check_gan(reentrant, compiler if whole else per_block(compiler))
    assert compiler.count == 2


def test_micro_batches_that_pop_inside_the_graph(compiler):
    model, twin = with_twin(Stack(3))

    @compiler
    def step(x):
        return model(x).mean() + tx.get_context(model).pop_loss({"aux": 0.5})

    with tx.ExtraContext(model) as ctx:
        logged = 0
        for x in torch.randn(4, 3, 6):
            step(x).backward()
            y, aux, _ = twin.terms(x)
            (y.mean() + 0.5 * aux).backward()
            logged += aux.detach()
        close((ctx.get_losses()["aux"], ctx.total_loss()), (logged, tensor(0.0)))
    close(filled(model), filled(twin))
    assert compiler.count == 1


@pytest.mark.parametrize("opened", ["outside", "inside"])
def test_pauses_teachers_and_pops_in_one_graph(compiler, opened):
    def program(model, ctx, x):
        with torch.no_grad():
            model(x + 1)
        with ctx.paused(model.layers[0]):
            model(x + 2)
        with ctx.paused():
            model(x + 3)
        model(x)
        first = ctx.pop_loss(within=model.layers[1])
        return first, ctx.total_loss(), ctx.get_losses()["aux"], ctx.pop_loss(), ctx.pop_loss()

    def own_block(model, x):
        with tx.ExtraContext(model) as ctx:
            return program(model, ctx, x)

    def run(model, prepare, x):
        if opened == "inside":
            return prepare(own_block)(model, x)
        with tx.ExtraContext(model) as ctx:
            model(x - 1)
            return (*prepare(program)(model, ctx, x), ctx.total_loss(), ctx.get_losses()["aux"])

    (model, twin), counts = with_twin(Stack()), []
    for x in torch.randn(2, 3, 6):
        results = run(model, compiler, x), run(twin, lambda function: function, x)
        counts.append(compiler.count)
        close(*results)
        for result in results:
            sum(index * value for index, value in enumerate(result, 1)).backward()
        close(filled(model), filled(twin))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("read", ["in the graph", "outside"])
def test_training_on_old_terms_again_is_reported(compiler, read):
    model = nn.Sequential(Gate(), Gate(), Gate())

    def step(x):
        y = model(x)
        return y + tx.get_context(model).total_loss() if read == "in the graph" else y

    step = torch.compile(step, backend="eager", fullgraph=True)  # whose backward can run twice
    with tx.ExtraContext(model) as ctx:

        def train():
            y = step(tensor(1.0))
            (y if read == "in the graph" else y + ctx.total_loss()).backward(retain_graph=True)

        train()
        with pytest.raises(RuntimeError, match="pop_loss"):
            train()


def test_a_loss_after_the_graphs_read_is_reported(compiler):
    model = Gate()
    step = compiler(lambda x: tx.get_context(model).total_loss() + model(x))
    with pytest.warns(UserWarning, match="'open' were recorded but never"), tx.ExtraContext(model):
        step(tensor(1.0))


@pytest.mark.parametrize("setting", ["whole", "blocks", "checkpointed blocks"])
def test_gradient_report_after_an_ordinary_step_under_inductor(setting):
    model, twin = with_twin(Stack(reentrant=False if setting == "checkpointed blocks" else None))
    for module in [model] if setting == "whole" else model.layers:
        module.compile(fullgraph=True)
    check_report(model, twin)


def test_each_ignore_costs_one_graph_and_leaves_out_the_work():
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    model = Stack(12)
    backend = aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, _: graph)
    for layer in model.layers:
        layer.compile(backend=backend, fullgraph=True)
    for ignore in [(), "metric/*", ["metric/*"], ["*/aux", "*/size"], ["*/size", "*/aux"], ()]:
        with tx.ExtraContext(model, ignore=ignore) as ctx:
            model(batch(requires_grad=True))
            ctx.total_loss()
    assert [("abs" in code, "pow" in code) for code in graphs] == [
        (True, True),
        (False, True),
        (False, False),
    ]
