"""The other model's tensors at every module's edges. It may be compiled or checkpointed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from torchextractx._compare.following import Graded
from torchextractx._compare.steps import Ends, Key, Named, Run, run_step, tap_edges
from torchextractx._contexts.calls import add_output, watch
from torchextractx._contexts.extra import ExtraContext
from torchextractx._contexts.lookup import get_context
from torchextractx._python.grouping import grouped
from torchextractx._torch.trees import is_inexact

_MARK = "compare:"  # sets our names apart from the model's own


def record(
    run: Run, modules: dict[str, nn.Module], graded: Graded
) -> tuple[dict[Key, Tensor], Ends]:
    """`modules` go by the reference's paths. A gradient is kept where the reference has one."""
    kept: dict[Key, Tensor] = {}
    places: dict[str, tuple[str, str]] = {}  # the path and the name behind each of our labels

    def keep_values(results: Named) -> list[Tensor]:
        """Reading copies them, so do that before backward adds the gradients."""
        kept.update({Key(None, name): result.detach().clone() for name, result in results})
        for label, values in get_context(run.model).pop_outputs(by_module=True).items():
            prefix, is_ours, name = label.partition(_MARK)
            if is_ours:
                places[label] = (path := run.rename(prefix.removesuffix("/"))), name
                kept.update({Key(path, name, call): x for call, x in enumerate(values)})
        return [result for _, result in results]

    def keep_gradients(context: ExtraContext) -> None:
        gradients = context.pop_gradients(by_module=True, allow_unused=True)
        for label, (path, name) in places.items():
            calls = sorted(graded.get(path, {}).get(name, ()))
            for call, gradient in zip(calls, gradients.get(label, ()), strict=False):
                if (value := kept.get(Key(path, name, call))) is not None:
                    found = torch.zeros_like(value) if gradient is None else gradient
                    kept[Key(path, name, call, True)] = found

    # Like blocks share a tap, and so a graph.
    groups = grouped((tuple(sorted(graded.get(path, ()))), m) for path, m in modules.items())
    with contextlib.ExitStack() as taps:
        for watched, members in groups.items():
            taps.enter_context(tap_edges(run.model, members, functools.partial(_see, watched)))
        return kept, run_step(run, keep_values, keep_gradients)


def _see(watched: Collection[str], module: nn.Module, side: str, named: Named) -> list[Tensor]:
    for name, x in named:
        add_output(module, _MARK + name, x.detach(), op="list")
    return [_stand_in(module, name, x, name in watched) for name, x in named]


def _stand_in(module: nn.Module, name: str, x: Tensor, is_watched: bool) -> Tensor:
    """A copy, as the reference has, so that both passes of a checkpoint tell the same tensors
    apart. A graph could not pass a change in place back, and so copies only what it must."""
    if is_watched and is_inexact(x):
        return watch(module, _MARK + name, x if torch.is_grad_enabled() else x.clone())
    return x if torch.compiler.is_compiling() else x.clone()
