"""Where the small eager step's time goes: stand-ins that each do one more part of the work."""

import contextlib
from types import SimpleNamespace

import torch
from contenders import BY_HAND, OURS, ROOT, SIZES, load, make_step
from features import warmed
from timing import interleave, row

import torchextractx as tx
from torchextractx._torch.state import is_plain_eager


def stand_in(device, *, copies=False, checks=False, opens=False):
    """A step whose blocks append their terms to two lists."""
    losses, metrics = [], []

    def appender(terms):
        def add(module, name, value):
            if not checks or is_plain_eager():
                terms.append(value.clone() if copies else value)

        return add

    models = load("models", ROOT / "benchmarks" / "models.py")
    models.tx = SimpleNamespace(add_loss=appender(losses), add_metric=appender(metrics))
    width, rows = SIZES["small"]
    torch.manual_seed(0)
    x = torch.randn(rows, width).to(device).requires_grad_()
    model = models.Net(width, depth=12).to(device)

    def step():
        with tx.ExtraContext(model) if opens else contextlib.nullcontext():
            total = model(x).mean() + torch.stack(losses).sum()
            torch.stack(metrics).mean()
            total.backward()
        losses.clear()
        metrics.clear()

    return step


def parts(options):
    device = options.device
    steps = {
        BY_HAND: make_step(BY_HAND, "small", "eager", device)[0],
        "lists": stand_in(device),
        "copies": stand_in(device, copies=True),
        "checks": stand_in(device, copies=True, checks=True),
        "context": stand_in(device, copies=True, checks=True, opens=True),
        OURS: make_step(OURS, "small", "eager", device)[0],
    }
    steps = {name: warmed(step, device) for name, step in steps.items()}
    yield row("parts of the small eager step", interleave(steps, 2 * options.seconds), BY_HAND)
