"""Compiled code gives what eager code gives, or says why not."""

import contextlib
import math
import subprocess
import sys
import types

import pytest
import torch
from torch import nn, tensor
from torch.autograd import forward_ad

import torchextractx as tx
from tests.helpers.graphs import static_outputs
from tests.helpers.project import ROOT
from tests.models import Layer, Script, Stack, batch, close, gradients, plain, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


class Masked(nn.Linear):
    """The gradient of `p.log()` is infinite where `p` is masked."""

    record = staticmethod(tx.add_output)

    def forward(self, x):
        p = super().forward(x).masked_fill(torch.arange(6) > 2, -math.inf).softmax(-1)
        self.record(self, "log_p", p.log())
        return p


@pytest.mark.parametrize("record", [tx.add_loss, tx.add_output])
def test_without_a_context_a_term_changes_no_gradient(compiler, record):
    tx.configure_null_context_behavior("silent")
    model, twin = with_twin(nn.Sequential(Masked(6, 6), Layer()))
    model[0].record = twin[0].record = record
    x = batch()
    (compiler(model)(x) + twin(x)).sum().backward()
    close(gradients(model), gradients(twin))
    assert model[1].critic.weight.grad is None


def test_an_output_that_the_objective_leaves_out_changes_no_gradient(compiler):
    (model, twin), x = with_twin(Masked(6, 6)), batch()
    for net, call in [(twin, twin), (model, compiler(model))]:
        with tx.ExtraContext(net):
            call(x).sum().backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_under_inductor_a_record_is_a_copy_of_what_the_graph_also_returns(inductor, dtype):
    def body(self, x):
        y = (x * 2).to(dtype)
        tx.add_output(self, "h", y)
        tx.add_metric(self, "m", y, "max")
        return y.clone()

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        inductor(model)(torch.ones(3)).zero_()
        assert ctx.get_outputs()["h"].all() and ctx.get_metrics()["m"].all()


def test_a_logger_gets_nested_tensors_as_they_were(compiler):
    def body(self, x):
        y = x + 1
        tx.get_context(self).log({"y": [y]}, extra=(y,))
        return y.mul_(10)

    model, seen = Script(body), []
    with tx.ExtraContext(model, lambda row, extra: seen.extend([*row["y"], *extra])):
        compiler(model)(tensor(0.0))
    assert seen == [1, 1]


def test_what_a_cuda_graph_would_overwrite_is_copied(monkeypatch):
    def body(self, x):
        tx.add_metric(self, "m", x.int(), weight=x + 0.5)
        tx.get_context(self).log({"x": x + 0.5})

    # The weight stands for one on the device, beside a value on the host.
    on_device = lambda value: value.is_floating_point()  # noqa: E731
    monkeypatch.setattr("torchextractx._torch.frames.outputs_may_be_overwritten", on_device)
    model, seen = Script(body), []
    compiled = torch.compile(model, backend=static_outputs, fullgraph=True)
    with tx.ExtraContext(model, seen.append) as ctx:
        for value in (1.0, 2.0):
            compiled(tensor(value))
        assert [term.weight for term in ctx._collector.named_entries("metric")["m"]] == [1.5, 2.5]
    assert seen == [{"x": 1.5}, {"x": 2.5}]


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def test_nothing_is_stale_after_a_cond(compiler):
    def body(self, x):
        ctx = tx.get_context(self)
        ctx["k"] = x + 1
        first = ctx["k"]
        tx.add_loss(self, "z", x.sum())
        y = branch(x)
        ctx["k"] = first + y
        return ctx["k"]

    wrapped = tx.with_extras(Script(body))

    def twice(x):
        return [(y, extras.losses) for y, extras in (wrapped(x), wrapped(2 * x))]

    close(compiler(twice)(torch.ones(1)), twice(torch.ones(1)))


@pytest.mark.parametrize("method", ["add_loss", "put", "get"])
def test_a_call_under_allow_in_graph_is_refused_by_name(compiler, method):
    model = nn.Identity()

    @torch.compiler.allow_in_graph
    def hidden(x):
        getattr(tx.get_context(model), method)("z", x.sum())
        return x.sin()

    refusal = rf"{method}\('z'\) cannot reach.*allow_in_graph"
    with pytest.raises(Exception, match=refusal), tx.ExtraContext(model):
        compiler(lambda x: hidden(x))(batch())


def writes(self, x):
    tx.get_context(self)["k"] = x + 1
    tx.add_metric(self, "m", x, "sum")
    return x


def reads(self, x):
    for _ in range(3):
        tx.add_metric(self, "m", x, "sum")
    return tx.get_context(self).get("k", x)


WRITER = Script(writes)


@pytest.mark.parametrize("order", [(1, 2, 1), (2, 1, 2)])
@pytest.mark.parametrize("writer", ["global", "argument"])
def test_whether_two_modules_share_a_context_is_guarded(compiler, order, writer):
    reader = Script(reads)
    step = compiler(lambda own, reader, x: reader((WRITER if writer == "global" else own)(x)))
    for count in order:
        roots = [nn.ModuleList([WRITER, reader])] if count == 1 else [WRITER, reader]
        with contextlib.ExitStack() as stack:
            contexts = [stack.enter_context(tx.ExtraContext(root)) for root in roots]
            result = step(WRITER, reader, tensor(1.0))
            sums = [ctx.get_metrics()["m"] for ctx in contexts]
        assert (result, sums) == ((2, [4]) if count == 1 else (1, [1, 3]))


def test_the_globals_of_a_module_named_like_the_package_are_guarded(compiler, monkeypatch):
    module = types.ModuleType("torchextractx_demo")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    vars(module).update(tx=tx, BETA=1)
    exec("def body(self, x):\n    tx.add_metric(self, 'm', x)\n    return BETA * x", vars(module))
    model = nn.Sequential(Script(module.body))
    with tx.ExtraContext(model):
        for module.BETA in (1, 5):
            assert compiler(model)(tensor(1.0)) == module.BETA


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr", "ignore:Node ")
def test_forward_mode(compiler):
    model, x, direction = Layer().eval(), batch(), batch()
    expected = torch.func.jvp(lambda x: model.terms(x)[:2], (x,), (direction,))[1]
    close(torch.func.linearize(model, x)[1](direction), expected[0])

    def by_dual(x):
        with tx.ExtraContext(model) as ctx, forward_ad.dual_level():
            model(forward_ad.make_dual(x, direction))
            return forward_ad.unpack_dual(ctx.total_loss()).tangent

    def by_transform(x):
        return torch.func.jvp(lambda x: wrapped(x)[1].losses["aux"], (x,), (direction,))[1]

    wrapped = tx.with_extras(model)
    for function in (by_dual, by_transform):
        close((function(x), compiler(function)(x)), (expected[1],) * 2)


@pytest.mark.parametrize("read", ["outside", "inside"])
def test_data_dependent_weights_and_shapes(compiler, read):
    def body(self, x):
        chosen = x[x > 0]
        tx.add_metric(self, "count", (x > 0).sum().item(), "sum")
        tx.add_metric(self, "top", x.max().item())
        tx.add_metric(self, "by number", chosen.mean(), weight=(x > 0).sum().item())
        tx.add_metric(self, "by size", chosen.mean(), weight=chosen.shape[0])
        tx.add_metric(self, "each", chosen, weight=chosen.square())
        tx.add_output(self, "chosen", chosen, "cat")
        tx.add_output(self, "chosen", x[x < 0], "cat")
        tx.add_loss(self, "z", chosen.sum())

    def run(prepare):
        if read == "inside":
            extras = prepare(tx.with_extras(model))(x)[1]
            return extras.losses, extras.metrics, extras.outputs
        with tx.ExtraContext(model) as ctx:
            prepare(model)(x)
            return ctx.get_losses(), ctx.get_metrics(), ctx.get_outputs()

    model, x = Script(body), batch()
    close(run(compiler), run(lambda module: module))


def test_numbers_keep_their_value_in_a_graph(compiler):
    def body(self, value):
        tx.add_metric(self, "m", value, "max")
        tx.add_metric(self, "flops", 42 * 10**18)
        tx.add_metric(self, "n[int]", 10**9, "sum")

    model = Script(body)
    with tx.ExtraContext(model) as ctx:
        for value in (0.5, 0.25, 1001.0, math.exp(100), math.exp(90)):
            compiler(model)(value)
        assert plain(ctx.get_metrics()) == {"m": math.exp(100), "flops": 4.2e19, "n": 5 * 10**9}
    assert compiler.count <= 3


def test_an_int_metric_that_overflows_inside_a_graph_is_refused(compiler):
    model = tx.with_extras(Script(lambda self, x: tx.add_metric(self, "n[int]", x, "sum")))
    close(compiler(model)(tensor(7))[1].metrics["n"], tensor(7, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="does not fit into int32"):
        compiler(model)(tensor(2**40))


def test_a_hook_under_compiled_autograd_is_no_recomputation():
    model, x = Stack(), batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        x.register_hook(lambda gradient: ctx.add_metric("norm", gradient.norm()))
        total = model(x).sum() + ctx.total_loss()
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            total.backward()
        close(ctx.get_metrics()["norm"], x.grad.norm())


AOT_PROGRAM = """
import sys, torch, torchextractx as tx
from tests.models import Stack, batch, close

def call(model, x):
    return model(x)

torch.manual_seed(0)
model, x = Stack(3), batch()
wrapped, (action, folder) = tx.with_extras(model), sys.argv[1:]
for name, root in {"context": model, "extras": wrapped}.items():
    with tx.ExtraContext(model if name == "context" else torch.nn.Identity()) as ctx:
        if action == "save":
            compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
            compiled.aot_compile(((root, x), {})).save_compiled_function(f"{folder}/{name}")
            continue
        with open(f"{folder}/{name}", "rb") as file:
            result = torch.compiler.load_compiled_function(file)(root, x)
        loss = ctx.total_loss() if name == "context" else result[1].losses["aux"]
    expected = model.terms(x)[1]
    close(*[(z, torch.autograd.grad(z, list(model.parameters()))) for z in (loss, expected)])
"""


@pytest.mark.needs_torch(2, 13)
def test_a_saved_aot_compile_function_records_in_another_process(tmp_path):
    (tmp_path / "program.py").write_text(AOT_PROGRAM)
    run = f"import runpy; runpy.run_path({str(tmp_path / 'program.py')!r}, run_name='__main__')"
    for action in ("save", "load"):
        subprocess.run([sys.executable, "-c", run, action, tmp_path], cwd=ROOT, check=True)
