"""The code for CUDA's streams and graphs, with stand-ins for both. The real ones need a GPU."""

import pytest
import torch
from torch import nn

import torchextractx as tx

pytestmark = pytest.mark.cpu_only("it pretends")


class OnCuda(torch.Tensor):
    is_cuda = True


@pytest.fixture
def cuda(monkeypatch):
    state = {"stream": 0, "capturing": False}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state["stream"])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state["capturing"])
    return state


@pytest.mark.parametrize("add", [tx.add_metric, tx.add_stats])
def test_a_captured_call_is_refused_unless_its_block_is_captured_too(cuda, add):
    model, value = nn.Identity(), torch.ones(2).as_subclass(OnCuda)
    cuda["capturing"] = True
    with tx.ExtraContext(model):
        add(model, "m", value)
    cuda["capturing"] = False
    with (
        tx.ExtraContext(model),
        pytest.raises(RuntimeError, match=r"\('m'\) ran while a CUDA graph"),
    ):
        cuda["capturing"] = True
        add(model, "m", value)


@pytest.mark.parametrize("streams", [1, 2])
def test_only_terms_from_one_stream_are_folded(cuda, streams):
    with tx.ExtraContext(nn.Identity()) as ctx:
        for step in range(200):
            cuda["stream"] = step % streams
            ctx.add_metric("m", torch.ones(()).as_subclass(OnCuda), "sum")
        assert (len(ctx._collector.named_entries("metric")["m"]) == 200) == (streams == 2)
        assert ctx.get_metrics()["m"] == 200
