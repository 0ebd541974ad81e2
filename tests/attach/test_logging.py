import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.attach import Logs
from tests.models import close, plain


@pytest.fixture
def layer():
    layer = Logs()
    layer.activate_logging()
    return layer


def test_off_until_activated_and_cleared_when_deactivated(layer):
    other = Logs()
    for module in (layer, other):
        module(tensor([1.0, -3.0]))
    assert other.log_dict == {}
    expected = {"mean_x": -1, "std_x": pytest.approx(8**0.5), "abs-max_x": 3, "scale": 2}
    assert layer.log_dict == pickle.loads(pickle.dumps(layer)).log_dict == expected
    layer(tensor([[4.0]], requires_grad=True))
    assert layer.log_dict == {"x": 4.0, "scale": 2}
    layer.deactivate_logging()
    layer(tensor(1.0))
    assert layer.log_dict == {}


def test_value_types(layer):
    changing = tensor(3)
    layer.log(count=changing, flag=tensor(True), exact=0.1, one=np.array([2.5]), none=torch.ones(0))
    layer.log(ints=np.array([-4, 2]), bools=tensor([True, False]), self=torch.ones(2).half())
    changing += 1
    logged = layer.log_dict
    assert [logged[key] for key in ("count", "flag", "exact", "one")] == [3, True, 0.1, 2.5]
    assert (logged["abs-max_ints"], logged["mean_bools"], logged["std_self"]) == (4, 0.5, 0)
    assert math.isnan(logged["mean_none"])
    assert {type(value) for value in logged.values()} == {int, bool, float}
    with pytest.raises(ValueError, match=r"log\(text=...\).*not str"):
        layer.log(fine=1, text="a")
    assert "fine" not in layer.log_dict


def test_values_reach_an_open_context_once(layer):
    model = nn.Sequential(nn.Identity(), layer)
    with tx.ExtraContext(model) as ctx:
        x = tensor(1.0, requires_grad=True)
        first = checkpoint(model, x, use_reentrant=False)
        model(tensor(3.0))
        first.backward()
        assert plain(ctx.get_metrics(by_module=True)) == {"1/x": 2, "1/scale": 2}
    assert layer.log_dict["x"] == 3
    close(x.grad, x.cos())


def test_logging_reads_no_value():
    layer = Logs()
    layer.activate_logging()
    with tx.ExtraContext(layer) as ctx:
        layer(torch.ones(3, device="meta"))  # a meta tensor has no value to wait for
        assert ctx.get_metrics()["std_x"].is_meta


def test_a_trace_leaves_no_proxy_behind(layer):
    torch.fx.symbolic_trace(layer)
    assert layer.log_dict == {}


def test_locating(layer):
    layer.child = nn.Sequential(nn.Identity(), Logs())
    assert tx.locate_logging_mixins(layer) == {"": layer, "child.1": layer.child[1]}


@pytest.mark.parametrize("order", [1, -1])
def test_a_lightning_module_cannot_have_the_mixin(order):
    lightning = pytest.importorskip("lightning")
    with pytest.raises(TypeError, match="both define `log`"):
        type("Both", (lightning.LightningModule, tx.LoggingMixin)[::order], {})
