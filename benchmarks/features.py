"""What single features cost, or save."""

import copy
import functools
import gc
import importlib
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from basics import peak_bytes
from contenders import BY_HAND, NO_CONTEXT, OURS, make_step
from timing import interleave, row
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx


def warmed(step, device):
    for _ in range(3):
        step()
    return step if device == "cpu" else lambda: (step(), torch.cuda.synchronize())[0]


def ignored(options):
    """Each block also has a metric that takes a singular value decomposition."""
    for mode in options.modes:
        torch.compiler.reset()
        make = functools.partial(make_step, size="medium", mode=mode, device=options.device)
        steps = {
            BY_HAND: make(BY_HAND)[0],
            "ignored": make(OURS, block="CostlyBlock", ignore="metric/spectrum")[0],
        }
        if mode == "eager":
            steps["wanted"] = make(OURS, block="CostlyBlock")[0]
        steps = {name: warmed(step, options.device) for name, step in steps.items()}
        yield row(f"costly metric, medium, {mode}", interleave(steps, options.seconds), BY_HAND)


def no_context(options):
    """A compiled training step. The compiler drops the twin's unused terms too."""
    tx.configure_null_context_behavior("silent")
    for size in [size for size in options.sizes if size != "demo"]:
        for mode in [mode for mode in options.modes if mode != "eager"]:
            torch.compiler.reset()
            steps = {
                name: make_step(NO_CONTEXT, size, mode, options.device, block=block)[0]
                for name, block in {"never records": "SilentBlock", OURS: "Block"}.items()
            }
            steps = {name: warmed(step, options.device) for name, step in steps.items()}
            times = interleave(steps, options.seconds)
            yield row(f"no context, {size}, {mode}", times, "never records")


def pipelining(options):
    """A term recorded 40 frames deep, in a block of 24 terms."""
    model, value = nn.Identity(), torch.ones(())

    def deep(frames):
        if frames:
            return deep(frames - 1)
        for _ in range(24):
            tx.add_metric(model, "m", value)

    name = "torch.distributed.pipelining.stage"
    stage = importlib.import_module(name)

    def block(imported):
        # Taking the module out again lets both cases run side by side in one process.
        sys.modules.update({name: stage}) if imported else sys.modules.pop(name, None)
        with tx.ExtraContext(model):
            deep(40)

    blocks = {"before": lambda: block(False), "pipelining imported": lambda: block(True)}
    times = interleave(blocks, options.seconds / 4, repeats=10)
    each = {label: [sample / 24 for sample in samples] for label, samples in times.items()}
    yield row("a term, 40 frames deep", each, "before", "us")


def taps(options):
    """A loss on each block of distilgpt2, and the features of its second block."""
    from transformers import AutoModel

    hooked = AutoModel.from_pretrained("distilbert/distilgpt2").to(options.device).eval()
    tapped, plain = copy.deepcopy(hooked), copy.deepcopy(hooked)
    tokens, terms = torch.randint(1000, (1, 64), device=options.device), []
    for model in (hooked, tapped):
        model.wte.requires_grad_(False)  # its dense gradient would hide everything else

    def energy(module, args, output):
        return output.square().mean()

    def with_hooks():
        (hooked(tokens).last_hidden_state.mean() + sum(terms)).backward()
        terms.clear()

    def with_taps():
        with tx.ExtraContext(tapped) as ctx:
            (tapped(tokens).last_hidden_state.mean() + ctx.total_loss()).backward()

    for block in hooked.h:
        block.register_forward_hook(lambda *call: terms.append(energy(*call)))
    tx.tap(tapped, "h.?", losses={"energy": energy})
    steps = {"plain hooks": with_hooks, "taps": with_taps}
    steps = {name: warmed(step, options.device) for name, step in steps.items()}
    yield row("step, distilgpt2", interleave(steps, 3 * options.seconds), "plain hooks")

    extractor = tx.extract(plain, "h.1")
    calls = {"whole forward": lambda: plain(tokens), "extract": lambda: extractor(tokens)}
    with torch.no_grad():
        calls = {name: warmed(call, options.device) for name, call in calls.items()}
        times = interleave(calls, options.seconds)
    yield row("second of six layers, distilgpt2", times, "whole forward")


def tapping(options):
    """Putting a tap on every layer, and taking it off."""
    models = {f"{n}": nn.Sequential(*[nn.Tanh() for _ in range(n)]) for n in (400, 4000)}
    calls = {n: lambda m=m: tx.tap(m, nn.Tanh, outputs="h").remove() for n, m in models.items()}
    yield row("tapping and removing", interleave(calls, options.seconds), "400")


def entropy(weights):
    return -(weights * weights.log()).sum(-1).mean()


class Attention(nn.Module):
    """With `records`, it has been edited to record a loss on its attention weights."""

    def __init__(self, width, records):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.records = records

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        if self.records:
            tx.add_loss(self, "entropy", entropy(weights))
        return self.out(x + weights @ v).tanh()


def call_taps(options):
    """A loss on the softmax of six attention blocks of width 128, on four sequences of 128."""
    x = torch.randn(4, 128, 128, device=options.device, requires_grad=True)

    def step(model):
        model.zero_grad()
        with tx.ExtraContext(model) as ctx:
            (model(x).square().mean() + ctx.total_loss()).backward()

    for mode in options.modes:
        torch.compiler.reset()
        models = {}
        for name in ("edited", "tapped"):
            torch.manual_seed(0)
            model = nn.Sequential(*[Attention(128, name == "edited") for _ in range(6)])
            if name == "tapped":
                losses = {"entropy": lambda module, args, weights: entropy(weights)}
                tx.tap(model, Attention, calls="softmax", losses=losses)
            for part in {"eager": [], "whole": [model]}.get(mode, model):
                part.compile(fullgraph=True)
            models[name] = model.to(options.device)
        steps = {n: warmed(functools.partial(step, m), options.device) for n, m in models.items()}
        torch.testing.assert_close(*[[p.grad for p in m.parameters()] for m in models.values()])
        yield row(f"call tap, {mode}", interleave(steps, options.seconds), "edited")


class Penalised(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        tx.add_loss(self, "z", y.square().mean())
        return y


def checkpoints(options):
    """Backward after the block. Ten times the checkpoints should take ten times as long."""

    def backward_time(model, reentrant):
        y = torch.randn(4, 4, requires_grad=True)
        with tx.ExtraContext(model) as ctx:
            for layer in model:
                y = checkpoint(layer, y, use_reentrant=reentrant)
            loss = y.sum() + ctx.total_loss()
        start = time.perf_counter()
        loss.backward()
        return time.perf_counter() - start

    models = {f"{n}": nn.ModuleList(Penalised(4, 4) for _ in range(n)) for n in (50, 500)}
    for reentrant in (False, True):
        times = {name: [] for name in models}
        for _ in range(7):
            gc.collect()
            gc.disable()  # a full collection walks all of torch
            for name, model in models.items():
                times[name].append(backward_time(model, reentrant))
            gc.enable()
        yield row(f"backward, {'' if reentrant else 'non-'}reentrant", times, "50")


def terms_in_a_checkpoint(options):
    """One checkpoint around 100 or 1,000 layers that each record a loss."""

    def step(model, reentrant):
        with tx.ExtraContext(model) as ctx:
            y = checkpoint(model, torch.randn(4, 4, requires_grad=True), use_reentrant=reentrant)
            (y.sum() + ctx.total_loss()).backward()

    few, many = (nn.Sequential(*[Penalised(4, 4) for _ in range(n)]) for n in (100, 1000))
    steps = {
        "1,000, reentrant": lambda: step(many, True),
        "100, reentrant": lambda: step(few, True),
        "1,000, non-reentrant": lambda: step(many, False),
    }
    yield row("terms in one checkpoint", interleave(steps, options.seconds), "1,000, reentrant")


def pool_on_rank(rank, ranks, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    with tx.ExtraContext(nn.Identity()) as ctx:
        for index in range(20):
            ctx.add_metric(f"load {index}", torch.rand(256))
        peak = peak_bytes(lambda: ctx.get_metrics(sync=True), "cpu")
    if rank == 0:
        torch.save(peak, f"{folder}/peak")
    dist.destroy_process_group()


def pooling(options):
    """The most tensor memory that a rank holds while it pools twenty metrics."""
    peaks = {}
    for ranks in (2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(pool_on_rank, (ranks, folder), nprocs=ranks)
            peaks[f"{ranks} ranks"] = [torch.load(f"{folder}/peak")]
    yield row("memory in pooling", peaks, "2 ranks", "kB")
