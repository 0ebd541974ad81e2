"""This library against doing the same by hand, and against the published 0.2.0.

python benchmarks/run.py [FIGURE ...] [--seconds 4] [--processes 5] [--device cuda]
"""

import argparse
import multiprocessing
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import basics
import features
import monitoring
import parts
import torch
from contenders import MODES, SIZES
from timing import Row, keep_freed_memory

FIGURES = {
    "steps": basics.steps,
    "parts": parts.parts,
    "calls": basics.calls,
    "scaling": basics.scaling,
    "memory": basics.memory,
    "compile": basics.compile_time,
    "import": basics.import_time,
    "ignored": features.ignored,
    "no-context": features.no_context,
    "pipelining": features.pipelining,
    "taps": features.taps,
    "tapping": features.tapping,
    "call-taps": features.call_taps,
    "checkpoints": features.checkpoints,
    "checkpoint-terms": features.terms_in_a_checkpoint,
    "pooling": features.pooling,
    "monitor": monitoring.steps,
    "monitor-memory": monitoring.memory,
    "decoding": monitoring.decoding,
    "per-sample": monitoring.per_sample,
}
# These count bytes, or start processes of their own.
MEASURED_ONCE = ("memory", "compile", "import", "pooling", "monitor-memory")


def measure(figure: str, options: argparse.Namespace) -> list[Row]:
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    torch._dynamo.config.recompile_limit = 64  # 0.2.0 compiles each block anew
    return list(FIGURES[figure](options))


def in_new_process(figure: str, options: argparse.Namespace) -> list[Row]:
    """Where a process's objects lie in memory moves its ratios by up to 0.02."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, figure, options).result()


def show(rows: tuple[Row, ...]) -> None:
    """One figure, from the rows that the processes gave for it."""
    label, base, _, unit, names = rows[0]
    cells = [f"{label:36} {base} {statistics.median(row.value for row in rows):.2f} {unit}"]
    for name in names:
        ratios = [row.ratios[name] for row in rows]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(rows) > 1 else ""
        cells.append(f"{name} {statistics.median(ratios):.3f}{spread}")
    print("   ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", nargs="*", help=f"any of {', '.join(FIGURES)}; default all")
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each step figure")
    parser.add_argument("--processes", type=int, default=5, help="that measure each figure")
    parser.add_argument("--rounds", type=int, default=3, help="of cold compiles")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=256, help="of the monitored model")
    parser.add_argument("--sequences", type=int, default=4, help="of 128 tokens, for that model")
    parser.add_argument("--dtype", default="float32", help="of that model")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.figures) - set(FIGURES):
        parser.error(f"unknown figures: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {options.device}")
    print("Ratios to the first column: the median of the processes (their range).")
    start = time.monotonic()
    for figure in options.figures or FIGURES:
        processes = 1 if figure in MEASURED_ONCE else options.processes
        runs = [in_new_process(figure, options) for _ in range(processes)]
        for rows in zip(*runs, strict=True):
            show(rows)
    print(f"Took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
