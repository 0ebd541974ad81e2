"""The hand-written loop that both trainers must match, and readers of what they logged."""

import contextlib
import os
import pickle
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import torchextractx as tx
from tests.helpers.observed import retained
from tests.helpers.ranks import WORLD
from tests.models import WIDTH, Layer, close

RATE = 0.1
WEIGHTS = {"aux": 0.25}


def schedule(step):
    return {"aux": 0.5 / (1 + step)}


def samples(count, seed=1):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


class Varied(Layer):
    """Also records a metric of each sort, from its input."""

    def forward(self, x):
        tx.add_metric(self, "load", x[:, :2].mean(0))
        tx.add_metric(self, "peak", x.max(), "max")
        tx.add_metric(self, "rows[int]", len(x), "sum")
        tx.add_metric(self, "level", x.mean(), weight=len(x))
        return super().forward(x)


def varied_metrics(batches, by_rows=False):
    """What one `Varied` layer's own metrics come to over `batches`."""
    load, rows = torch.stack([x[:, :2].mean(0) for x in batches]).mean(0), torch.cat(batches)
    load = rows[:, :2].mean(0) if by_rows else load
    values = {"load/0": load[0], "load/1": load[1], "peak": rows.max(), "level": rows.mean()}
    return {"rows": len(rows), **{name: value.item() for name, value in values.items()}}


def by_hand(model, windows, terms, weights=WEIGHTS, divisor=None):
    """One SGD step for each window of batches; returns each window's terms, batch by batch.

    `terms(batch, window)` gives the main loss, the loss "aux" and the metric "size".
    """
    optimizer, seen = torch.optim.SGD(model.parameters(), RATE), []
    for step, window in enumerate(windows):
        weight = (weights(step) if callable(weights) else weights or {}).get("aux", 1)
        seen.append([])
        for batch in window:
            main, aux, size = terms(batch, window)
            total = main + weight * aux
            (total / (divisor or len(window))).backward()
            values = {"main": main, "total": total, "loss/aux": aux, "size": size}
            seen[-1].append({name: value.item() for name, value in values.items()})
        optimizer.step()
        optimizer.zero_grad()
    return seen


def by_layer(net, batches):
    """The means over `batches` of each layer's terms and the whole model's, by their log keys."""
    rows = []
    for x in batches:
        _, aux, size = net.terms(x)
        rows.append({"loss/aux": aux.item(), "size": size.item()})
        for index, layer in enumerate(net.layers):
            x, aux, size = layer.terms(x)
            path = f"net.layers.{index}"
            rows[-1] |= {f"loss/{path}/aux": aux.item(), f"{path}/size": size.item()}
    return means(rows, rows[0])


def check_steps(steps, twin, windows, input_of=lambda batch: batch, divisor=None):
    """`steps` holds what `on_step` got in each call, with a copy of the net at that time."""
    for (metrics, net), window in zip(steps, windows, strict=True):
        expected = by_layer(twin.net, map(input_of, window))
        keys = ["net.layers.0/size", "net.layers.1/size"]
        close(metrics, {key: torch.tensor(expected[key]) for key in keys})
        by_hand(twin, [window], twin.terms, divisor=divisor)
        check_parameters(net, twin.net)


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def joined(lists):
    return [item for items in lists for item in items]


def means(rows, names=("loss/aux", "size")):
    return {name: sum(row[name] for row in rows) / len(rows) for name in names}


def check_entry(entry, expected, prefix="", suffix=""):
    found = {name: float(entry[prefix + name + suffix]) for name in expected}
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


def check_parameters(model, twin, **tolerances):
    close(list(model.parameters()), list(twin.parameters()), **tolerances)


def check_clean(model):
    assert not any("extra_context" in vars(module) for module in model.modules())
    assert not any(name.endswith("_step") for name in vars(model))
    assert b"torchextractx" not in pickle.dumps(model)


def tensorboard_scalars(folder):
    """`{step: {tag: value}}` from the one events file under `folder`."""
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (path,) = Path(folder).rglob("events.out.*")
    reader, steps = events.EventAccumulator(str(path)).Reload(), {}
    for tag in reader.Tags()["scalars"]:
        for event in reader.Scalars(tag):
            steps.setdefault(event.step, {})[tag] = event.value
    return steps


class HostReads(TorchFunctionMode):
    """Notes `clock()` whenever this package does what would wait for an accelerator."""

    WAITING = ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "nonzero")

    def __init__(self, clock):
        super().__init__()
        self.clock, self.times = clock, set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = sys._getframe(1).f_code.co_filename
        if function.__name__ in self.WAITING and caller.startswith(os.path.dirname(tx.__file__)):
            self.times.add(self.clock())
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def launched(rank, **more):
    """The environment of `torchrun`. The process group exists already."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": WORLD, "LOCAL_WORLD_SIZE": WORLD}
    variables |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1, **more}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        try:
            yield
        finally:
            if (state := sys.modules.get("accelerate.state")) is not None:
                state.AcceleratorState._reset_state(reset_partial_state=True)
                state.GradientState._reset_state()


def run_example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")


MONITORED = "net.layers.1.mix"


def stats_by_hand(twin, windows, divisor=None):
    """For each optimizer step, the outputs of `MONITORED`, each with its gradient."""
    seen, steps = retained(twin, [MONITORED]), []
    for window in windows:
        by_hand(twin, [window], twin.terms, divisor=divisor)
        steps.append({path: outputs[:] for path, outputs in seen.items()})
        seen[MONITORED].clear()
    return steps


def logged_stats(entry):
    return {key: float(value) for key, value in entry.items() if "stats/" in key}


def stats_to_log(stats):
    fields = ("rms", "absmax")
    return {f"stats/{key}/{f}": getattr(row, f) for key, row in stats.items() for f in fields}
