import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.backward.oracle import Net, assert_matches, everything, loop, sample_losses
from torchextractx.backward import CTX, BatchGrad, GradStats, extend, extensions

pytestmark = pytest.mark.needs_torch(2, 11)

# Dynamo itself reads `.grad` of the tensors that enter a graph, and hides this warning.
graph_break_warning = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")


@pytest.fixture
def model():
    torch._dynamo.reset()
    torch.manual_seed(0)
    yield nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 2))
    CTX.remove_hooks()


def test_a_compiled_model_is_refused_by_extend(model):
    with pytest.raises(ValueError, match=r"module '0'.*Extend the uncompiled model"):
        extend(nn.Sequential(torch.compile(model)))
    assert not model._forward_hooks


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_extended_model_trains_compiled_and_is_inspected_eagerly(model, backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    twin, x, counter = copy.deepcopy(model), torch.randn(5, 3), CompileCounterWithBackend(backend)
    expected = loop(twin, sample_losses(twin(x)))
    compiled = torch.compile(extend(model), backend=counter, fullgraph=True)
    for _ in range(2):
        sample_losses(compiled(x)).sum().backward()
        assert_close(model[0].weight.grad, expected["0.weight"].sum(0))
        model.zero_grad()
        with everything():
            sample_losses(model(x)).sum().backward()
        assert_matches(model, expected)
        model.zero_grad()
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match=r"'0.weight'.*torch.compile"):
        compiled(x).sum().backward()
    assert not hasattr(model[0].weight, "grad_batch")
    with extensions(GradStats()), pytest.warns(UserWarning, match=r"skipped.*torch\.compile"):
        compiled(x).sum().backward()
    assert counter.frame_count == 1


@graph_break_warning
def test_graph_breaks_give_a_refusal_and_no_wrong_result(model):
    def forward(m, x):
        x = m.body[:2](x)
        torch._dynamo.graph_break()
        return m.body[2](x)

    compiled = torch.compile(extend(Net(forward, body=model)), backend="aot_eager")
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match=r"torch\.compile"):
        compiled(torch.randn(5, 3)).sum().backward()


@graph_break_warning
def test_backward_called_from_a_compiled_function(model):
    x = torch.randn(5, 3)
    expected = loop(model, sample_losses(model(x)))
    with everything():
        torch.compile(lambda y: sample_losses(y).sum().backward(), backend="aot_eager")(
            extend(model)(x)
        )
    assert_matches(model, expected)


def test_an_extended_model_exports(model):
    x = torch.randn(5, 3)
    assert_close(torch.export.export(extend(model), (x,)).module()(x), model(x))
