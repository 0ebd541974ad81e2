import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import torchextractx as tx
from tests.helpers.graphs import all_kinds, calls
from tests.models import Script, batch, close

OPS = torch.ops.torchextractx


@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize("name", ["add_loss", "add_metric", "add_output"])
@pytest.mark.parametrize("value", ["grad", "transposed", "scalar"])
def test_opcheck(name, value):
    value = {"grad": batch(requires_grad=True), "transposed": batch().T, "scalar": torch.tensor(1)}[
        value
    ]
    extra = ("mean", torch.tensor(2.0)) if name == "add_metric" and value.dim() else ()
    results = torch.library.opcheck(getattr(OPS, name).default, (value, "name", *extra))
    assert set(results.values()) == {"SUCCESS"}


def test_the_schemas_that_saved_programs_hold():
    schemas = [str(op.default._schema) for op in (OPS.add_loss, OPS.add_metric, OPS.add_output)]
    assert schemas == [
        "torchextractx::add_loss(Tensor value, str name, str? op=None) -> Tensor",
        "torchextractx::add_metric(Tensor value, str name, str? op=None, Tensor? weight=None)"
        " -> Tensor",
        "torchextractx::add_output(Tensor value, str name, str? op=None) -> Tensor",
    ]


@pytest.mark.parametrize("op", [OPS.add_loss, OPS.add_metric, OPS.add_output])
def test_the_ops_under_transforms(op):
    x = batch(requires_grad=True)
    result = torch.vmap(lambda column: op(column, "n"), in_dims=1)(x)
    close(result, x.T)
    close(torch.autograd.grad(result.square().sum(), x)[0], 2 * x)
    close(torch.vmap(torch.func.grad(lambda row: op(row, "n").square().sum()))(x), 2 * x)


def traced_graphs(model, x):
    graphs = []

    def keep(graph_module, _):
        graph_module.graph.eliminate_dead_code()
        graphs.append(calls(graph_module))
        return graph_module

    def backend(graph_module, inputs):
        graphs.append(calls(graph_module))
        return aot_autograd(fw_compiler=keep)(graph_module, inputs)

    torch.compile(model, backend=backend, fullgraph=True)(x)
    return graphs


@pytest.mark.needs_torch(2, 11)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_dynamo_carries_the_ops_and_the_backend_gets_copies():
    model = Script(all_kinds)
    with tx.ExtraContext(model):
        dynamo, backend = traced_graphs(model, batch())
    pytest.importorskip("expecttest").assert_expected_inline(
        dynamo,
        """\
%0 = input
%1 = square(%0)
%2 = mean(%1)
%3 = torchextractx.add_loss.default(%2, 'z', None)
%4 = amax(%0)
%5 = detach(%4)
%6 = torchextractx.add_metric.default(%5, 'top', 'max', None)
%7 = cos(%0)
%8 = torchextractx.add_output.default(%7, 'h', None)
%9 = sin(%0)
%10 = output((%9, %3, %6, %8))""",
    )
    pytest.importorskip("expecttest").assert_expected_inline(
        backend,
        """\
%0 = input
%1 = aten.pow.Tensor_Scalar(%0, 2)
%2 = aten.mean.default(%1)
%3 = aten.clone.default(%2)
%4 = aten.amax.default(%0)
%5 = aten.detach.default(%4)
%6 = aten.clone.default(%5)
%7 = aten.cos.default(%0)
%8 = aten.clone.default(%7)
%9 = aten.sin.default(%0)
%10 = output((%9, %3, %6, %8))""",
    )


@pytest.mark.needs_torch(2, 11)
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
def test_inference_without_a_context_computes_no_term():
    with torch.no_grad():
        _, backend = traced_graphs(Script(all_kinds).eval(), batch())
    pytest.importorskip("expecttest").assert_expected_inline(
        backend,
        """\
%0 = input
%1 = aten.sin.default(%0)
%2 = output((%1,))""",
    )
