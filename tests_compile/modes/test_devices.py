"""CUDA/CPU parity. Every body runs on both devices, against a twin on the CPU where it can."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist

import torchextractx as tx
from tests.helpers import observed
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
        "torchextractx._torch.frames.outputs_may_be_overwritten", lambda value: True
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


@pytest.fixture(params=["default", "reduce-overhead"])
def steps(request, device):
    """`steps(model)` yields the compiled model for each step: warm-up, recording and replays."""
    if device == "cpu" and request.param != "default":
        pytest.skip("on the CPU the two modes make the same code")

    def run(model):
        compiled = torch.compile(model, mode=request.param, fullgraph=True)
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            yield compiled

    return run


@pytest.mark.parametrize("reentrant", [False, True])
def test_losses_in_a_checkpoint(device, steps, reentrant):
    model, twin = with_twin(Stack(reentrant=reentrant).to(device))
    for compiled in steps(model):
        check_step(model, twin, compiled, device=device)


@pytest.mark.parametrize("checkpoint", ["none", "non-reentrant", "reentrant"])
def test_a_tap_and_a_monitor(device, steps, checkpoint):
    (model, twin), paths = observed.layers("used inside and outside", checkpoint), ["0.inner"]
    seen, x = observed.retained(twin, paths), observed.sequences()
    (twin(x).square().sum() + seen["0.inner"][0].exp().mean()).backward()
    losses = {"z": lambda module, args, y: y[0].exp().mean()}
    tx.tap(model.to(device), paths, losses=losses, gradients="h")
    tx.monitor(model, paths)
    for compiled in steps(model):
        model.zero_grad()
        with tx.ExtraContext(model) as ctx:
            y = compiled(x.detach().to(device).requires_grad_())
            (y.square().sum() + ctx.total_loss()).backward()
            close(ctx.get_gradients()["h"][0], seen["0.inner"][0].grad, check_device=False)
            observed.check_rows(ctx.get_stats(), seen)
        close(gradients(model), gradients(twin), check_device=False)


def test_watch(device, steps):
    model = Script(lambda self, x: tx.watch(self, "h", 2 * x).sin())
    for compiled in steps(model):
        x = batch()
        with tx.ExtraContext(model) as ctx:
            compiled(x.to(device)).sum().backward()
            close(ctx.get_gradients(), {"h": [(2 * x).cos()]}, check_device=False)


def test_pooling_with_one_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend, store = "nccl" if device == "cuda" else "gloo", dist.FileStore(f"{tmp_path}/store", 1)
    if device == "cpu" and sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x = Stack().to(device), batch(device=device, requires_grad=True)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        with tx.monitor(model, "layers.?"), tx.ExtraContext(model) as ctx:
            (model(x).sum() + ctx.total_loss()).backward()
            ctx.add_metric("rows[int]", torch.tensor(2**24 + 1, device=device), "max")
            close(ctx.get_metrics(sync=True), ctx.get_metrics())
            assert ctx.get_stats(sync=True).scalars() == pytest.approx(ctx.get_stats().scalars())
    finally:
        dist.destroy_process_group()


@no_gpu
@pytest.mark.cuda
class TestOnlyOnCuda:
    def test_a_captured_forward_warns(self):
        model, x, graph = Stack().cuda(), batch(device="cuda"), torch.cuda.CUDAGraph()
        model.terms(x)  # cuBLAS cannot start up during a capture
        warns = pytest.warns(UserWarning, match="CUDA graph was captured")
        with warns, tx.ExtraContext(model), torch.no_grad(), torch.cuda.graph(graph):
            model(x)

    def test_metrics_from_two_streams(self):
        model, streams = torch.nn.Identity(), [torch.cuda.Stream(), torch.cuda.Stream()]
        with tx.ExtraContext(model) as ctx:
            for step in range(200):
                with torch.cuda.stream(streams[step % 2]):
                    ones = torch.ones(1024, 1024, device="cuda")
                    tx.add_metric(model, "m", (ones @ ones).mean(), "sum")
            torch.cuda.synchronize()
            assert ctx.get_metrics()["m"].item() == pytest.approx(200 * 1024)

    def test_gradient_report_refuses_cuda_graphs(self):
        model = Stack().cuda()
        with tx.ExtraContext(model) as ctx:
            loss = torch.compile(model, mode="reduce-overhead")(batch(device="cuda")).sum()
            with pytest.raises(RuntimeError, match=r"gradient_report.*reduce-overhead"):
                ctx.gradient_report(loss)
            (loss + ctx.total_loss()).backward()
