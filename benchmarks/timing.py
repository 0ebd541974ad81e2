"""Interleaved timing, so that a slow spell of the machine falls on all contenders alike."""

import ctypes
import platform
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple


def keep_freed_memory() -> None:
    """Glibc returns freed tensors to the system, and the page faults that follow vary a step's
    time by several percent."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)


def interleave(
    calls: dict[str, Callable[[], object]], seconds: float, repeats: int = 1
) -> dict[str, list[float]]:
    """Seconds for each call, in rounds that take the contenders in random order."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffle = list(calls), random.Random(0).shuffle
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[order[0]]) < 5:
        shuffle(order)
        for name in order:
            call, start = calls[name], time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats)
    return times


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of the ratios within a round."""
    return statistics.median(s / base for s, base in zip(samples, baseline, strict=True))


class Row(NamedTuple):
    """One figure from one process: the baseline's own value, and the others' ratios to it."""

    label: str
    base: str
    value: float
    unit: str
    ratios: dict[str, float]


def row(label: str, samples: dict[str, list[float]], base: str, unit: str = "ms") -> Row:
    scale = {"s": 1, "ms": 1e3, "us": 1e6, "MB": 1e-6, "kB": 1e-3}[unit]
    ratios = {name: ratio(found, samples[base]) for name, found in samples.items() if name != base}
    return Row(label, base, statistics.median(samples[base]) * scale, unit, ratios)
