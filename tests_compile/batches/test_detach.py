import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchextractx as tx

pytestmark = pytest.mark.needs_torch(2, 11)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh())

    def forward(self, x):
        return self.body(x)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("how", ["wrapper", "torch's own class", "in place", "forward"])
def test_the_copy_of_a_compiled_model_runs_its_own_weights(compiler, how, warm):
    model, x = Net(), torch.randn(2, 3)
    expected = model(x)
    tx.tap(model, "body.0", losses={"sum": lambda module, args, output: output.sum()})
    if how == "in place":
        compiler.each([model])
    elif how == "forward":
        model.forward = compiler(model.forward)
    else:
        model = compiler(model if how == "wrapper" else model.body)
    if warm:
        tx.configure_null_context_behavior("silent")
        model(x)
    detached = tx.detach_tensors(model)
    for one in (detached, model):
        with tx.ExtraContext(one) as ctx:
            output = one(x)
            assert output.requires_grad == ctx.total_loss().requires_grad == (one is model)
        assert_close(output, expected)
