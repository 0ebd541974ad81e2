import copy
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torchextractx as tx
from tests.helpers.attach import check_tapped_step, energy, foreign_model
from tests.helpers.graphs import all_kinds, calls
from tests.models import (
    Script,
    Stack,
    batch,
    check_step,
    close,
    gradients,
    needs_torchscript,
    plain,
    with_twin,
)

needs_compiler = pytest.mark.needs_torch(2, 11, reason="compiles or exports")


def without_dead_code(traced):
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


@pytest.mark.parametrize(
    "change",
    [
        without_dead_code,
        copy.deepcopy,
        lambda traced: pickle.loads(pickle.dumps(traced)),
        lambda traced: fx.Transformer(traced).transform(),
        fx.symbolic_trace,
    ],
)
def test_a_traced_module_still_records(change):
    model, twin = with_twin(Stack())
    traced = without_dead_code(change(fx.symbolic_trace(model)))
    assert calls(traced).count("torchextractx.add_") == 4
    check_step(traced, twin)
    outer = nn.Sequential(traced)
    with tx.ExtraContext(outer) as ctx:
        outer(batch())
        assert list(ctx.get_losses(by_module=True)) == ["0.layers.0/aux", "0.layers.1/aux"]
    with pytest.warns(UserWarning, match="No active ExtraContext"):
        traced(batch())


@needs_compiler
def test_a_traced_module_compiles(compiler):
    model, twin = with_twin(Stack())
    traced = fx.symbolic_trace(model)
    check_step(traced, twin, compiler(traced))


@pytest.mark.parametrize("where", ["*.inner", "[01]"])
def test_taps_survive_tracing(where):
    model, twin = with_twin(foreign_model())
    on_block = lambda block, args, y: block.inner(args[0]).square().mean()  # noqa: E731
    tx.tap(model, where, losses={"e": energy if where == "*.inner" else on_block})
    if where == "*.inner":
        traced = fx.symbolic_trace(model)
        check_tapped_step(traced, twin, traced)
        with pytest.raises(ValueError, match=r"'0\.inner' is tapped"):
            tx.fx.lift_extras(traced)
    x = batch()
    close(fx.symbolic_trace(tx.with_extras(model))(x)[1].losses, tx.with_extras(model)(x)[1].losses)


def test_the_graphs():
    traced = fx.symbolic_trace(Script(all_kinds))
    assert_expected_inline(
        calls(traced),
        """\
%0 = input
%1 = square(%0)
%2 = mean(%1)
%3 = torchextractx.add_loss.default(%2, 'z', None)
%4 = context_call(self, '', 'add_loss', 'z', %3, None)
%5 = amax(%0)
%6 = to_tensor(%5)
%7 = torchextractx.add_metric.default(%6, 'top', 'max', None)
%8 = context_call(self, '', 'add_metric', 'top', %7, 'max')
%9 = cos(%0)
%10 = torchextractx.add_output.default(%9, 'h', None)
%11 = context_call(self, '', 'add_output', 'h', %10, None)
%12 = sin(%0)
%13 = output(%12)""",
    )
    assert_expected_inline(
        calls(tx.fx.lift_extras(traced)),
        """\
%0 = input
%1 = square(%0)
%2 = mean(%1)
%3 = torchextractx.add_loss.default(%2, 'z', None)
%4 = amax(%0)
%5 = to_tensor(%4)
%6 = torchextractx.add_metric.default(%5, 'top', 'max', None)
%7 = cos(%0)
%8 = torchextractx.add_output.default(%7, 'h', None)
%9 = sin(%0)
%10 = reduce_calls('loss', 'z', 'sum', [(%3, None, None)])
%11 = reduce_calls('metric', 'top', 'mean', [(%6, 'max', None)])
%12 = reduce_calls('output', 'h', 'stack', [(%8, None, None)])
%13 = Extras({'z': %10}, {'top': %11}, {'h': %12})
%14 = output((%9, %13))""",
    )
    assert_expected_inline(
        calls(tx.fx.strip_extras(traced)),
        """\
%0 = input
%1 = sin(%0)
%2 = output(%1)""",
    )


def rich(self, x):
    ctx = tx.get_context(self)
    ctx.put("h", x * ctx.get("gain", 1.0))
    if ctx.active:
        ctx.add_metric("rows[int]", x.shape[0], "sum")
        ctx.add_metric("mean", x.mean(), weight=x.shape[0])
        ctx.add_metric("mean", 1.0)
        ctx.add_output("h", ctx["h"], "list")
    return x + 1


def test_numbers_weights_and_shared_objects_in_a_traced_module():
    traced, x = fx.symbolic_trace(Script(rich)), torch.full((3,), 5.0)
    with tx.ExtraContext(traced) as ctx:
        ctx.put("gain", 2.0)
        traced(x)
        assert plain(ctx.get_metrics()) == {"rows": 3, "mean": 4}
        close((ctx["h"], ctx.get_outputs()), (2 * x, {"h": [2 * x]}))


TRACERS = {
    "symbolic": lambda model, x: fx.symbolic_trace(model),
    "real": lambda model, x: make_fx(model)(x),
    "fake": lambda model, x: make_fx(model, tracing_mode="fake")(x),
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False),
    "strict": lambda model, x: torch.export.export(model, (x,), strict=True),
}
TRACER_MARKS = {"jit": needs_torchscript, "export": needs_compiler, "strict": needs_compiler}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize(
    "tracer", [pytest.param(name, marks=TRACER_MARKS.get(name, ())) for name in TRACERS]
)
def test_tracing_leaves_nothing_in_a_live_context(tracer):
    def body(self, x):
        self.extra_context.add_loss("direct", x.sum())
        tx.get_context(self).log(x)
        return rich(self, x)

    model = Script(body)
    with tx.ExtraContext(model, logger=pytest.fail) as ctx:
        TRACERS[tracer](model, batch())
        assert ctx.summary().count("\n") == 0 and "h" not in ctx


@pytest.mark.parametrize("tracer", ["symbolic", "real"])
def test_lifting_gives_values_and_gradients(tracer):
    (model, twin), x = with_twin(Stack()), batch()
    traced = TRACERS[tracer](model, x)
    before = traced.code
    y, extras = tx.fx.lift_extras(traced)(x)
    expected = twin.terms(x)
    close((y, extras.losses["aux"], extras.metrics["size"]), expected)
    torch.autograd.backward([y.sum() + extras.losses["aux"], expected[0].sum() + expected[1]])
    close(gradients(model), gradients(twin))
    assert traced.code == before


def test_passes_on_a_graph_with_structured_inputs_and_outputs():
    model, x = Script(lambda self, d: {"a": all_kinds(self, d["x"]), "b": [d["x"] + 1]}), batch()
    traced = make_fx(model)({"x": x})
    expected = {"a": x.sin(), "b": [x + 1]}
    output, extras = tx.fx.lift_extras(traced)({"x": x})
    close((output, extras.losses), (expected, {"z": x.square().mean()}))
    close(tx.fx.strip_extras(traced)({"x": x}), expected)


def test_stripping_drops_only_what_fed_the_ops():
    model, x = Stack(), batch()
    stripped = tx.fx.strip_extras(fx.symbolic_trace(model))
    close(stripped(x), model.terms(x)[0])
    assert "critic" not in str(stripped) and b"torchextractx" not in pickle.dumps(stripped)

    def in_place(self, x):
        y = x * 2
        tx.add_loss(self, "z", y.relu_().sum() + self.relu(y.sub_(1)).sum())
        return y

    stripped = tx.fx.strip_extras(fx.symbolic_trace(Script(in_place, relu=nn.ReLU(inplace=True))))
    close(stripped(x), ((2 * x).relu() - 1).relu())


def test_what_a_graph_cannot_hold_is_refused():
    for body in (
        lambda self, x: tx.get_context(self).add_hook("h", print),
        lambda self, x: tx.get_context(self).total_loss(),
        lambda self, x: tx.ExtraContext(self).__enter__(),
    ):
        with pytest.raises(fx.proxy.TraceError, match=r"add_hook|with_extras"):
            fx.symbolic_trace(Script(body))
    with pytest.raises(TypeError, match="GraphModule"):
        tx.fx.lift_extras(Stack())
