import pytest
import torch

from torchextractx.backward import CTX


@pytest.fixture(autouse=True)
def double_precision_and_no_hooks_left():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    CTX.remove_hooks()
