"""CUDA/CPU parity. Every body runs on both devices, against a twin on the CPU where it can."""

import contextlib
import copy

import pytest
import torch

import torchextractx as tx
from tests.helpers.attach import Logs
from tests.helpers.graphs import static_outputs
from tests.models import Script, Stack, batch, check_step, close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[no_gpu, pytest.mark.cuda])])
def device(request):
    return request.param


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    return (lambda m: m) if request.param == "eager" else lambda m: torch.compile(m, fullgraph=True)


def test_values_and_gradients_match_the_cpu(device, prepare):
    (model, twin), x = with_twin(Stack()), batch(requires_grad=True)
    with tx.ExtraContext(model.to(device)) as ctx:
        y = prepare(model)(x.to(device))
        results = y, ctx.total_loss(), ctx.get_metrics()["size"]
    expected = twin.terms(x)
    for y, aux, _ in (results, expected):
        (y.mean() + aux).backward()
    assert {result.device.type for result in results} == {device}
    close((results, gradients(model)), (expected, gradients(twin)), check_device=False)


def test_autocast(device, prepare):
    (model, twin), x = with_twin(Stack().to(device)), batch(device=device)
    with tx.ExtraContext(model) as ctx, torch.autocast(device, torch.bfloat16):
        prepare(model)(x)
        total, expected = ctx.total_loss(), twin.terms(x)[1]
    assert total.dtype == torch.float32
    torch.autograd.backward([total, expected])
    close((total, gradients(model)), (expected.float(), gradients(twin)), rtol=0.05, atol=0.02)


@contextlib.contextmanager
def no_waiting(device):
    """On CUDA torch checks this itself. On the CPU, reading a value stands for waiting."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    # Some CPU kernels read a value of their own; only calls from Python count.
    nested = {child.id for e in profile.events() if "aten::" in e.name for child in e.cpu_children}
    names = {event.name for event in profile.events() if event.id not in nested}
    assert "aten::stack" in names and not names & {"aten::item", "aten::is_nonzero"}


@pytest.mark.filterwarnings("ignore:Synchronization debug mode", "ignore:.*Profiler clears events")
def test_recording_does_not_wait_for_the_device(device, prepare):
    def body(self, x):
        tx.add_loss(self, "z", x.sum())
        tx.add_metric(self, "m", x.mean(), weight=x.abs().sum())
        tx.add_metric(self, "m", x.mean(), weight=3)
        tx.add_metric(self, "m", 0.5)
        tx.add_output(self, "h", x)
        return self.logs(x)

    model, x = Script(body, logs=Logs()), batch(device=device)
    model.logs.activate_logging()
    call = prepare(model)
    with tx.ExtraContext(model) as ctx:
        call(x)
        with no_waiting(device):
            for _ in range(70):  # enough to be folded
                call(x)
            results = ctx.total_loss(), ctx.get_metrics()["m"]
    weight = x.abs().sum() + 3
    close(results, (71 * x.sum(), (weight * x.mean() + 0.5) / (weight + 1)))


def test_cuda_graphs_with_several_forwards_in_a_context(device):
    model, twin = with_twin(Stack().to(device))
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm-up, recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        check_step(model, twin, compiled, forwards=2, device=device)


def check_results_outlive_later_forwards(model, call, device):
    twin, kept, expected = copy.deepcopy(model), [], []
    for _ in range(3):
        inputs = [batch(device=device) for _ in range(3)]
        with tx.ExtraContext(model) as ctx, torch.no_grad():
            for x in inputs:
                call(x)
            kept.append([*ctx.losses["aux"][::2], ctx.get_metrics()["size"]])
            firsts = [twin.layers[0].terms(x)[1] for x in inputs]
            expected.append([*firsts, sum(twin.terms(x)[2] for x in inputs) / 3])
    close(kept, expected)


def test_cuda_graphs_leave_earlier_results_alone(device):
    model = Stack().to(device)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    check_results_outlive_later_forwards(model, compiled, device)


def test_a_backend_that_overwrites_its_outputs_as_cuda_graphs_do(monkeypatch):
    model = Stack()
    compiled = torch.compile(model, backend=static_outputs, fullgraph=True)
    with pytest.raises(AssertionError):
        check_results_outlive_later_forwards(model, compiled, "cpu")
    monkeypatch.setattr(
        "torchextractx._modes.intake.outputs_may_be_overwritten", lambda value: True
    )
    check_results_outlive_later_forwards(model, compiled, "cpu")


def test_data_parallel(device):
    model, twin = with_twin(Stack().to(device))
    x = batch(8, device=device)
    parallel = torch.nn.DataParallel(model)
    if device == "cpu":  # on a machine with a GPU, the wrapper has moved the model there
        parallel.cpu().device_ids = []
    with tx.ExtraContext(parallel) as ctx:
        parallel(x)
        ctx.total_loss().backward()
    sum(twin.terms(part)[1] for part in x.chunk(len(parallel.device_ids) or 1)).backward()
    close(gradients(model), gradients(twin))
