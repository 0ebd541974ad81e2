"""`python -m torchextractx` checks this installation, on a device and with a compiler backend."""

from __future__ import annotations

import argparse
import platform
import sys

import torch

import torchextractx as tx
from torchextractx._installation import CHECKS, obstacle_to_compiling


def _accelerator() -> str:
    names = [name for name in ("cuda", "xpu", "mps") if hasattr(torch, name)]
    backends = {name: getattr(torch.backends if name == "mps" else torch, name) for name in names}
    return next((name for name in names if backends[name].is_available()), "cpu")


def _main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torchextractx", description=__doc__)
    parser.add_argument("--device", default=_accelerator(), help="default: %(default)s")
    parser.add_argument("--backend", default="inductor", help="default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        device = torch.ones(1).to(options.device).cpu().to(options.device).device
    except Exception as error:
        parser.error(f"cannot use the device {options.device!r}: {_first_line(error)}")
    try:
        obstacle = obstacle_to_compiling(device, options.backend)
    except ValueError as error:
        parser.error(str(error))
    print(
        f"torchextractx {tx.__version__}, torch {torch.__version__}, Python "
        f"{platform.python_version()}, device {device}, backend {options.backend}"
    )
    outcomes = []
    for backend in (None, options.backend):
        for name, check in CHECKS.items():
            print(f"{backend or 'uncompiled'}: {name} ... ", end="", flush=True)
            outcome = f"skipped: {obstacle}" if backend and obstacle else "ok"
            try:
                if outcome == "ok":
                    check(device, backend)
            except Exception as error:
                outcome = f"FAILED: {type(error).__name__}: {_first_line(error)}"
            print(outcome, flush=True)
            outcomes.append(outcome.partition(":")[0])
    passed, failed, skipped = map(outcomes.count, ("ok", "FAILED", "skipped"))
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed else 0


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


if __name__ == "__main__":
    sys.exit(_main())
