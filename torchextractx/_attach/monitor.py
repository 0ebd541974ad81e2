"""`monitor`: statistics of what modules return, and of the gradients there."""

from __future__ import annotations

from torchextractx._attach.firing import Tap
from torchextractx._attach.select import Where, select
from torchextractx._attach.tap import install
from torchextractx._python.handle import Handle
from torchextractx._python.models import Model, as_module


def monitor(model: Model, where: Where = "*", *, inputs: bool = False) -> Handle:
    """Record statistics of each chosen module's output, and of the gradient there.

    Each floating or complex tensor in the output has a row: the first is `"output"`, and the others
    go by their places, such as `"output.1"` or `"output.logits"`. A module that has no such tensor,
    or never runs, is passed over. Read the result with `ctx.get_stats()`.

    Args:
        model: The model. Paths are relative to it.
        where: As for `tap`. By default, every module.
        inputs: Do the same for the first floating argument, under `"input"`. Its gradient is only
            the part that flows back through the module.

    Returns:
        A handle. Its `remove()`, or the end of a `with` block on it, removes the monitor.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> with tx.monitor(model, nn.ReLU), tx.ExtraContext(model) as ctx:
    ...     model(torch.randn(3, 4)).sum().backward()
    ...     list(ctx.get_stats())
    ['1/output', '1/output.grad']
    """
    root, template = as_module(model, "monitor"), Tap([])
    template.monitors = ("input", "output") if inputs else ("output",)
    template.has_run = True  # so that it is never reported as idle
    return install(template, root, select(root, where, "monitor", skips_scripts=where == "*"))
