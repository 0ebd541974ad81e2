"""`with_extras` under export and the functional transforms, and plain exports."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from functorch.compile import aot_module, nop
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import torchextractx as tx
from tests.helpers.graphs import all_kinds, calls
from tests.models import (
    Script,
    Stack,
    batch,
    close,
    gradients,
    is_unbound,
    needs_torchscript,
    with_twin,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_compiler = pytest.mark.needs_torch(2, 11, reason="compiles or exports")
needs_fx_dataclasses = pytest.mark.needs_torch(2, 11, reason="FX in 2.0 cannot return `Extras`")


def any_rows():
    return {"x": {0: torch.export.Dim("rows")}}


def exported(module, strict):
    return torch.export.export(module, (batch(),), dynamic_shapes=any_rows(), strict=strict)


FORMS = {
    "eager": lambda module: module,
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "compile": lambda module: torch.compile(module, backend="aot_eager", fullgraph=True),
    "symbolic": torch.fx.symbolic_trace,
    "symbolic pickle": lambda module: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
    "make_fx": lambda module: make_fx(module)(batch(7)),
    "aot_module": lambda module: aot_module(module, nop),
    "export": lambda module: exported(module, False).module(),
    "strict": lambda module: exported(module, True).module(),
}
FORM_MARKS = {
    **dict.fromkeys(["compile", "export", "strict"], needs_compiler),
    **dict.fromkeys(["symbolic pickle", "make_fx"], needs_fx_dataclasses),
}


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=FORM_MARKS.get(form, ())) for form in FORMS]
)
@pytest.mark.parametrize("context_open", [False, True])
def test_values_and_gradients(form, context_open):
    (model, twin), x = with_twin(Stack()), batch(7)
    with tx.ExtraContext(model if context_open else twin) as ctx:
        module = FORMS[form](tx.with_extras(model))
        y, extras = module(x)
        assert ctx.summary().count("\n") == 0
        assert not context_open or all(tx.get_context(m) is ctx for m in model.modules())
    assert isinstance(extras, tx.Extras) and is_unbound(model)
    expected = twin.terms(x)
    close((y, extras.losses["aux"], extras.metrics["size"]), expected)
    torch.autograd.backward([y.sum() + extras.losses["aux"], expected[0].sum() + expected[1]])
    ours = gradients(model if form == "make_fx" else module)
    close(ours, gradients(twin))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_compiler)])
def test_torch_func(request, compiled):
    model, x = Stack(), batch(3)
    wrapped = tx.with_extras(model)
    parameters = dict(wrapped.named_parameters())

    def aux(parameters, row):
        return functional_call(wrapped, parameters, (row,))[1].losses["aux"]

    def per_sample(x):
        return vmap(grad(aux), in_dims=(None, 0))(parameters, x)

    result = (request.getfixturevalue("compiler")(per_sample) if compiled else per_sample)(x)
    for index, row in enumerate(x):
        expected = torch.autograd.grad(model.terms(row)[1], list(model.parameters()))
        close([value[index] for value in result.values()], expected)
    close(vmap(wrapped)(x)[1].metrics["size"], torch.stack([model.terms(row)[2] for row in x]))
    close(jacrev(aux, 1)(parameters, x), jacrev(lambda x: model.terms(x)[1])(x))


def test_a_context_around_grad_gets_plain_values():
    model, x = Stack(), batch()
    with tx.ExtraContext(model) as ctx:
        grad(lambda x: model(x).sum())(x)
        close(ctx.total_loss(), model.terms(x)[1])


def run_elsewhere(tmp_path, program):
    preamble = "import sys, torch\nx = torch.load('x.pt')\n"
    subprocess.run(
        [sys.executable, "-c", preamble + program], cwd=tmp_path, check=True, timeout=120
    )
    return torch.load(tmp_path / "result.pt")


@needs_compiler
def test_a_saved_export_loads_in_a_new_process(tmp_path):
    model, x = Stack(), batch(9)
    torch.save(x, tmp_path / "x.pt")
    for strict in (False, True):
        torch.export.save(exported(tx.with_extras(model), strict), tmp_path / f"{strict}.pt2")
    program = """
import torchextractx
results = [torch.export.load(f"{strict}.pt2").module()(x) for strict in (False, True)]
torch.save([(y, e.losses["aux"], e.metrics["size"]) for y, e in results], "result.pt")
"""
    close(run_elsewhere(tmp_path, program), [model.terms(x)] * 2)


@needs_compiler
def test_plain_programs_run_without_the_package(tmp_path):
    model, x = Stack(), batch(9)
    torch.save(x, tmp_path / "x.pt")
    tx.configure_null_context_behavior("raise")
    torch.export.save(exported(model, False), tmp_path / "0.pt2")
    torch.export.save(exported(model, True), tmp_path / "1.pt2")
    torch.export.save(
        exported(tx.fx.strip_extras(torch.fx.symbolic_trace(model)), False), tmp_path / "2.pt2"
    )
    program = """
sys.modules["torchextractx"] = None
modules = [torch.export.load(f"{i}.pt2").module() for i in range(3)]
torch.save([module(x) for module in modules], "result.pt")
"""
    close(run_elsewhere(tmp_path, program), [model.terms(x)[0]] * 3)


@needs_torchscript
def test_a_jit_trace_is_a_plain_program():
    model, x = Stack(), batch()
    traced = torch.jit.trace(model, batch(), check_trace=False)
    kinds = {node.kind() for node in traced.inlined_graph.nodes()}
    assert kinds <= {"aten::linear", "aten::tanh", "aten::add", "prim::GetAttr", "prim::Constant"}
    close(traced(x), model.terms(x)[0])


@needs_compiler
@pytest.mark.parametrize("strict", [False, True])
def test_the_exported_graphs(strict):
    model = Script(all_kinds)
    program = torch.export.export(model, (batch(),), strict=strict).run_decompositions({})
    assert_expected_inline(
        calls(program.graph_module),
        """\
%0 = input
%1 = aten.sin.default(%0)
%2 = output((%1,))""",
    )
    program = torch.export.export(tx.with_extras(model), (batch(),), strict=strict)
    assert "torchextractx" not in calls(program.graph_module)
    assert "torchextractx.Extras" in torch.utils._pytree.treespec_dumps(program.call_spec.out_spec)


@needs_compiler
def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x, path = Stack().eval(), batch(9), tmp_path / "model.onnx"
    torch.onnx.export(
        tx.with_extras(model), (batch(),), path, dynamic_shapes=any_rows(), verbose=False
    )
    results = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    close(list(map(torch.as_tensor, results)), model.terms(x))


def test_keyword_arguments_and_bad_input():
    layer = torch.nn.MultiheadAttention(6, 2)
    (_, weights), extras = tx.with_extras(layer)(
        batch(), key=batch(), value=batch(), need_weights=False
    )
    assert (weights, extras) == (None, tx.Extras({}, {}, {}))
    with pytest.raises(TypeError, match=r"nn\.Module"):
        tx.with_extras(abs)
