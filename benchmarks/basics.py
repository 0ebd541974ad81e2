"""What every user pays: steps, entering, calls without a context, memory, compiles and import."""

import compileall
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import warnings

import torch
from contenders import BY_HAND, CHAINED, OURS, PUBLISHED, library, make_step
from timing import interleave, row
from torch import nn

CONTENDERS = (BY_HAND, OURS, PUBLISHED)


def warmed_steps(options, size, mode, contenders=CONTENDERS, depth=12):
    torch.compiler.reset()
    steps, gradients = {}, []
    for name in contenders:
        step, model = make_step(name, size, mode, options.device, depth)
        if size == "demo" and steps:  # its twin draws the random weights in another order
            model.load_state_dict(gradients[0][0].state_dict())
        for _ in range(3):
            step()
        gradients.append((model, [parameter.grad for parameter in model.parameters()]))
        torch.testing.assert_close(gradients[-1][1], gradients[0][1], rtol=1e-3, atol=1e-3)
        on_gpu = options.device != "cpu"
        steps[name] = (lambda step=step: (step(), torch.cuda.synchronize())) if on_gpu else step
    return steps


def steps(options):
    for size in options.sizes:
        for mode in options.modes:
            spellings = (CHAINED,) if (size, mode) == ("small", "eager") else ()
            contenders = warmed_steps(options, size, mode, CONTENDERS + spellings)
            times = interleave(contenders, options.seconds)
            yield row(f"step, {size}, {mode}", times, BY_HAND)


def entering(count):
    model = nn.Sequential(
        *[nn.Sequential(*[nn.ReLU() for _ in range(9)]) for _ in range(count // 10)]
    )

    def block(package):
        with package.ExtraContext(model):
            pass

    calls = {name: lambda name=name: block(library(name)) for name in (OURS, PUBLISHED)}
    return {"list(modules())": lambda: list(model.modules()), **calls}


def calls(options):
    times = interleave(entering(1000), options.seconds / 4, repeats=5)
    yield row("enter and exit, 1,000 modules", times, "list(modules())", "us")
    for training in (True, False):
        module, value = nn.ReLU().train(training), torch.ones(())

        def thousand(get_context, module=module, value=value):
            for _ in range(1000):
                get_context(module).add_loss("z", value)

        getters = {name: library(name).get_context for name in (PUBLISHED, OURS)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            runs = {
                name: lambda getter=getter: thousand(getter) for name, getter in getters.items()
            }
            times = interleave(runs, options.seconds / 4)
        each = {name: [sample / 1000 for sample in samples] for name, samples in times.items()}
        yield row(f"no context, {'train' if training else 'eval'} mode", each, PUBLISHED, "us")


def scaling(options):
    """Ten times the work should take ten times as long."""

    def terms(count):
        model, value = nn.Sequential(*[nn.ReLU() for _ in range(count)]), torch.ones(())
        package = library(OURS)

        def block():
            with package.ExtraContext(model) as ctx:
                for module in model:
                    package.get_context(module).add_metric("m", value)
                ctx.get_metrics(by_module=True)

        return block

    for label, make in {"modules": lambda n: entering(n)[OURS], "terms": terms}.items():
        gc.disable()  # a full collection walks all of torch, and only the larger run would meet one
        times = interleave({"1,000": make(1000), "10,000": make(10_000)}, options.seconds / 4)
        gc.enable()
        yield row(f"scaling in {label}", times, "1,000")


def peak_bytes(step, device):
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def memory(options):
    for mode in options.modes:
        contenders = warmed_steps(options, "medium", mode)
        peaks = {name: [peak_bytes(step, options.device)] for name, step in contenders.items()}
        yield row(f"peak tensor memory, {mode}", peaks, BY_HAND, "MB")


def in_new_process(program, **environment):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(__file__), **environment}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    return [float(word) for word in output.split()]


START_COMPILER = """
import time, torch, contenders
torch.compile(lambda x: x.sin().sum())(torch.ones(64, requires_grad=True)).backward()
"""
FIRST_STEP = """
torch.set_num_threads({threads})
torch._dynamo.config.recompile_limit = 64
step, _ = contenders.make_step({name!r}, "small", {mode!r}, {device!r})
start = time.perf_counter()
step()
print(time.perf_counter() - start)
"""


def compile_time(options):
    """The first step, in a new process whose caches hold only a trivial function."""
    with tempfile.TemporaryDirectory() as folder:
        cache, started = os.path.join(folder, "cache"), os.path.join(folder, "started")
        in_new_process(START_COMPILER, TORCHINDUCTOR_CACHE_DIR=cache)
        os.rename(cache, started)
        for mode in [mode for mode in options.modes if mode != "eager"]:
            times = {name: [] for name in CONTENDERS}
            for name in CONTENDERS * options.rounds:
                shutil.copytree(started, cache)
                program = START_COMPILER + FIRST_STEP.format(name=name, mode=mode, **vars(options))
                times[name] += in_new_process(program, TORCHINDUCTOR_CACHE_DIR=cache)
                shutil.rmtree(cache)
            yield row(f"cold compile, {mode}", times, BY_HAND, "s")


IMPORT = """
import sys, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import torchextractx
print(middle - start, time.perf_counter() - start)
assert "torch._dynamo" not in sys.modules
"""


def import_time(options):
    compileall.compile_dir(os.path.dirname(library(OURS).__file__), quiet=1)  # as pip does
    alone, both = zip(*[in_new_process(IMPORT) for _ in range(3 * options.rounds)], strict=True)
    yield row("import", {"torch": list(alone), "with this library": list(both)}, "torch")
