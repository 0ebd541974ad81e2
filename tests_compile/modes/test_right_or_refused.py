"""Programs that a compiled graph could get wrong without a sign."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import WIDTH, Script, batch, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)


class Rooted(nn.Linear):
    """With `zero`, its term has an infinite derivative."""

    def __init__(self, add, zero):
        super().__init__(WIDTH, WIDTH)
        self.add, self.floor = add, 0.0 if zero else 1.0

    def forward(self, x):
        y = super().forward(x)
        self.add(self, "root", (y.square().sum() * self.floor).sqrt())
        return y.tanh()


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("add", [tx.add_loss, tx.add_output])
def test_a_term_that_is_left_out_changes_no_gradient(add, compiler):
    model, twin = with_twin(nn.Sequential(Rooted(add, zero=False), Rooted(add, zero=True)))
    x = batch()
    for net, call in [
        (twin, twin),
        (model, torch.compile(model, backend=compiler, fullgraph=True)),
    ]:
        with tx.ExtraContext(net) as ctx:
            y = call(x)
            read = ctx.get_losses if add is tx.add_loss else ctx.get_outputs
            (y.sum() + read(by_module=True)["0/root"].sum()).backward()
    assert all(gradient.isfinite().all() for gradient in gradients(twin))
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_term_that_is_left_out_of_a_region_changes_no_gradient(compiler):
    class Region(nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            y = super().forward(x)
            tx.add_loss(self, "root", (y.square().sum() * self.gain).sqrt())
            return y.tanh()

    layers = [Region(WIDTH, WIDTH) for _ in range(4)]
    for index, layer in enumerate(layers):
        layer.register_buffer("gain", torch.tensor(float(index % 2)))
    (model, twin), x = with_twin(nn.Sequential(*layers)), batch(requires_grad=True)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for net, call in [(twin, twin), (model, compiled)]:
        with tx.ExtraContext(net) as ctx:
            (call(x).sum() + ctx.get_losses(by_module=True)["1/root"]).backward()
    assert all(gradient.isfinite().all() for gradient in gradients(twin))
    close(gradients(model), gradients(twin))


def test_a_graph_run_by_another_thread_is_refused_before_it_writes():
    def body(self, x):
        tx.get_context(self)["k"] = x.sum()
        return x.sin()

    model = Script(body)
    compiled = torch.compile(model, backend="aot_eager")
    with ThreadPoolExecutor(1) as pool, tx.ExtraContext(model) as ctx:
        for _ in range(2):
            compiled(batch())
        before = ctx["k"]
        with pytest.raises(RuntimeError, match="Another thread or task"):
            pool.submit(compiled, batch()).result()
        assert ctx["k"] is before
        compiled(x := batch())
        close(ctx["k"], x.sum())


@pytest.mark.parametrize("breaks", [False, True])
def test_a_context_in_a_variable_credits_the_running_module(breaks):
    def record(context, x):
        if breaks:
            torch._dynamo.graph_break()
        context.add_metric("m", x.sum())

    def body(self, x):
        record(tx.get_context(self.child), x)
        return x.sin()

    model = nn.Sequential(Script(body, child=nn.Identity()))
    with tx.ExtraContext(model) as ctx:
        torch.compile(model, backend="aot_eager", fullgraph=not breaks)(batch())
        assert list(ctx.get_metrics(by_module=True)) == ["0/m"]


def test_a_compiled_read_inside_a_checkpoint_is_refused():
    def body(self, x):
        tx.add_metric(self, "m", x.mean())
        return (x * tx.get_context(self).get_metrics()["m"]).sin()

    model = Script(body)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with tx.ExtraContext(model), pytest.raises(RuntimeError, match="Compiled code reads recorded"):
        checkpoint(compiled, batch(requires_grad=True), use_reentrant=False)
