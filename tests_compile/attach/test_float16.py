"""A compiled float16 value counts as eager code would have stored it.

`make test-gpu-kernels` runs these through the kernels that Inductor writes for a GPU.
"""

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.gpu_kernels import gpu_kernels  # noqa: F401
from tests.models import Script

pytestmark = [
    pytest.mark.needs_torch(2, 11),
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
]


@pytest.mark.parametrize(
    ("value", "factor", "key", "field"),
    [
        (300.0, 1.0, "0/output", "nonfinite"),
        (1e-4, 1.0, "0/output", "zeros"),
        (1.0, 300.0, "0/output.grad", "nonfinite"),
        (1.0, 1e-4, "0/output.grad", "zeros"),
    ],
)
def test_overflow_and_underflow(value, factor, key, field):
    model = nn.Sequential(
        Script(lambda self, x: x * x), Script(lambda self, x: (x * factor) * factor)
    )
    x = torch.tensor([value, 0.5] * 8, dtype=torch.float16, requires_grad=True)
    rows = []
    for call in (model, torch.compile(model, fullgraph=True)):
        with tx.monitor(model, "0"), tx.ExtraContext(model) as ctx:
            call(x).backward(torch.ones_like(x))
            rows.append(getattr(ctx.get_stats()[key], field))
    assert rows[0] == rows[1] > 0
