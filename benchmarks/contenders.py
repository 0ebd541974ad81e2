"""The same training step three ways: by hand, with this library, and with the published 0.2.0."""

import importlib.util
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

import torchextractx

ROOT = Path(__file__).resolve().parent.parent
PEER = ROOT / ".peer"

BY_HAND, OURS, PUBLISHED = "by hand", "this library", "0.2.0"
CHAINED, NO_CONTEXT = "with get_context", "no context"
MODES = ("eager", "whole", "per block")
SIZES = {"small": (32, 32), "medium": (128, 256), "demo": None}  # width, rows


def load(name: str, path: Path, keep: bool = False) -> ModuleType:
    """A fresh copy of the module at `path`. Dynamo finds a function's globals by module name."""
    name = name if keep else f"{name}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def library(contender: str) -> ModuleType:
    """0.2.0 is someone else's package of the same name: it is kept in a folder of its own."""
    if contender != PUBLISHED:
        return torchextractx
    entry = PEER / "torchextractx" / "__init__.py"
    if not entry.exists():
        install = ["install", "--quiet", "--no-deps", "--target", PEER, "torchextractx==0.2.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return sys.modules.get("published") or load("published", entry, keep=True)


def module_first(package: ModuleType) -> SimpleNamespace:
    """0.2.0 has no `add_loss(module, ...)`, which the demo calls."""
    return SimpleNamespace(
        add_loss=lambda module, *term: package.get_context(module).add_loss(*term),
        add_metric=lambda module, *term: package.get_context(module).add_metric(*term),
    )


def make_step(
    contender: str,
    size: str,
    mode: str,
    device: str = "cpu",
    depth: int = 12,
    block: str | None = None,
    **context_options: object,
) -> tuple[Callable[[], None], torch.nn.Module]:
    """Forward and backward, with entering the context and reading losses and metrics."""
    package = library(contender)
    models = load("models", ROOT / "benchmarks" / "models.py")
    torch.manual_seed(0)
    if size == "demo":
        source = load("demo", ROOT / "examples" / "mixture_of_experts.py")
        if contender == PUBLISHED:
            source.tx = module_first(package)
        by_hand = contender == BY_HAND
        model = models.by_hand_language_model(source) if by_hand else source.LanguageModel()
        torch.manual_seed(0)
        x = torch.randint(source.BYTES, (source.BATCH, source.CONTEXT)).to(device)
    else:
        width, rows = SIZES[size]
        block = getattr(models, block or ("Block" if contender == OURS else "ChainedBlock"))
        by_hand = contender == BY_HAND
        model = models.ByHandNet(width, depth) if by_hand else models.Net(width, depth, block)
        x = torch.randn(rows, width).to(device).requires_grad_()
    models.tx = package
    model.to(device)
    for module in {"eager": [], "whole": [model], "per block": model.blocks}[mode]:
        module.compile(fullgraph=True, dynamic=False)

    def by_hand_step() -> None:
        y, loss, _ = model(x)
        (y.mean() + loss).backward()

    def bare_step() -> None:
        model(x).mean().backward()

    def recorded_step() -> None:
        with package.ExtraContext(model, **context_options) as ctx:
            total = model(x).mean()
            for loss in ctx.get_losses().values():
                total = total + loss
            ctx.get_metrics()
            total.backward()

    return {BY_HAND: by_hand_step, NO_CONTEXT: bare_step}.get(contender, recorded_step), model
