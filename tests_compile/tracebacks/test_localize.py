import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.tracebacks import Block, Child, Model, OldStyle, failure, notes
from torchextractx._tracebacks.decorators import LocalizedException, localized_module
from torchextractx._tracebacks.notes import localize

pytestmark = pytest.mark.needs_torch(2, 11)


@pytest.fixture
def counter():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize("block", [localize, tx.ExtraContext])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_shape_error_while_tracing(counter, block, fullgraph):
    model = torch.compile(Model(nn.Linear(5, 4)), backend=counter, fullgraph=fullgraph)
    assert notes(failure(model, lambda: model(torch.ones(2, 4)), block)) == [
        "Raised in module 'towers.text.3' (Linear) of Model, "
        "called with args[0]: (2, 4) torch.float32 on cpu."
    ]


def test_a_shape_error_in_the_first_layer_of_a_compiled_function(counter):
    model = Model(nn.ReLU())
    step = torch.compile(lambda x: model(x).sum(), backend=counter)
    (note,) = notes(failure(model, lambda: step(torch.ones(2, 7))))
    assert "'towers.text.0' (Linear)" in note and "(2, 7)" in note


def test_a_forbidden_graph_break(counter):
    class Printing(nn.Module):
        def forward(self, x):
            print(x)
            return x

    model = Model(Printing())
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    assert "'towers.text.3' (Printing)" in notes(failure(model, lambda: compiled(torch.ones(4))))[0]


def test_a_failure_inside_a_finished_graph_says_what_is_not_known(counter):
    model = nn.Sequential(nn.Embedding(3, 4), nn.ReLU())
    compiled = torch.compile(model, backend=counter)
    (note,) = notes(failure(model, lambda: compiled(torch.tensor([5]))))
    assert "the root module (Sequential)" in note and "run it eagerly" in note


def test_a_block_inside_compiled_code(counter):
    model, x = Model(nn.ReLU()), torch.ones(4)

    @torch.compile(backend=counter, fullgraph=True)
    def step(x):
        with localize(model):
            return model(x)

    for _ in range(2):
        assert_close(step(x), model(x))
    assert counter.frame_count == 1


def test_decorated_modules_compile_once_whatever_their_names(counter):
    x = torch.ones(3, requires_grad=True)
    for name in ("a", "b", None):
        model = Child(name=name)
        assert_close(torch.compile(model, backend=counter, fullgraph=True)(x), model(x))
    assert counter.frame_count == 1


def test_decorated_modules_under_a_compiled_checkpoint(counter):
    model, x = nn.Sequential(Block(), OldStyle()), torch.ones(2, requires_grad=True)
    step = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend=counter, fullgraph=True
    )
    assert_close(torch.autograd.grad(step(x).sum(), x), torch.autograd.grad(model(x).sum(), x))


def test_many_decorated_classes_do_not_share_a_recompile_limit(counter):
    for index in range(10):
        cls = localized_module(type(f"Layer{index}", (nn.Tanh,), {}))
        torch.compile(cls(), backend=counter, fullgraph=True)(torch.ones(1))
    assert counter.frame_count == 10


def test_failures_of_a_compiled_decorated_module(counter):
    @localized_module
    class Picky(Block):
        def forward(self, x):
            if x.dim() > 1:
                raise ValueError("vectors only")
            return self.fc(x)

    compiled = torch.compile(Picky(name="picky"), backend=counter)
    with pytest.raises(torch._dynamo.exc.TorchRuntimeError):
        compiled(torch.ones(7))
    with pytest.raises(LocalizedException, match="Exception in picky"):
        compiled(torch.ones(2, 2))
