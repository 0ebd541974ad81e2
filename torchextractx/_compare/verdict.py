"""`compare` itself: which passes run, and how much of a difference rounding explains."""

from __future__ import annotations

import functools
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from torchextractx._attach.select import Where, select
from torchextractx._compare.following import Maker, Pass
from torchextractx._compare.recording import record
from torchextractx._compare.report import Comparison, Row
from torchextractx._compare.sketches import Sketch, distance, fits, sketch
from torchextractx._compare.steps import WEIGHT, Ends, Key, Run, refusing_updates, run_step
from torchextractx._distributed.wrappers import has_sharded_module
from torchextractx._python.models import Model, as_module
from torchextractx._torch.distributed import is_dtensor, is_split_by_zero
from torchextractx._torch.inductor import compiling_for_comparison
from torchextractx._torch.version import TORCH_VERSION

Modules: TypeAlias = dict[str, nn.Module]  # by the reference's paths
# Each key with its row, or with None if it has no counterpart.
Judged: TypeAlias = Iterator[tuple[Key, Row | None]]

_SHAKE = _FLOOR = 2  # in units of eps
_FINEST = 2.0**-19  # a long float32 sum errs by several of its own eps
_TF32 = 2.0**-10
_MOST_SHAKES = 4  # one can miss a near tie, as in a router
# Two weights that are further apart are transposed or simply differ, so their gradients are not
# compared. A wrong weight shows in its module's output.
_SAME_WEIGHTS = 0.05


def compare(
    reference: Model,
    other: Model,
    step: Callable[[Any], object],
    other_step: Callable[[Any], object] | None = None,
    *,
    where: Where = "*",
    rename: Callable[[str], str] | None = None,
    eps: float | None = None,
) -> Comparison:
    """Run a step on two models, and name the modules that differ by more than rounding.

    Each module is judged on its own code, given the same inputs, in values and in gradients.
    Weights, buffers, `.grad`, the random state and the taps end as they began.

    Args:
        reference: The model to trust. It must be able to run eagerly.
        other: It may be compiled, checkpointed, in another dtype or on another device.
        step: `step(model)` runs a forward and returns tensors, in any structure. Backward starts
            from those that have a graph. It runs several times, under one seed.
        other_step: Takes the place of `step` for `other`.
        where: The reference's modules to compare, as for `tap`.
        rename: Turns a path of `other` into the reference's.
        eps: The precision to allow for. By default the coarsest in use: weights, autocast, TF32.

    >>> model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(8, 4)
    >>> port = nn.Sequential(model[0], nn.GELU("tanh"))
    >>> tx.compare(model, port, lambda m: m(x)).first.module
    '1'
    """
    ours = Run(as_module(reference, "compare"), step)
    theirs = Run(as_module(other, "compare"), other_step or step, rename or str)
    _check(ours, theirs, eps)
    modules, wanted = _modules_of(ours), dict(select(ours.model, where, "compare", True))
    others = _modules_of(theirs)
    paired = {path: others[path] for path in wanted if path in others}
    if not paired or (list(paired) == [""] and len(wanted) > 1 and len(others) > 1):
        raise ValueError("compare found no submodule with the same path in both. Pass rename=.")
    follow, tell = functools.partial(Pass, ours, modules, paired), _progress()
    try:
        tell("running the reference")
        with refusing_updates(ours.model):
            free = follow({})
        with compiling_for_comparison():
            tell("running the other model")
            with refusing_updates(theirs.model):
                untapped = run_step(theirs)
            tell("recording the other model")
            tensors, tapped = record(theirs, paired, free.graded)
        if not any(key.path is not None and key in free.sketches for key in tensors):
            raise ValueError("compare has nothing to compare: no chosen module ran in both steps.")
        eps = eps or max(_eps_of(ours.model, free.ends), _eps_of(theirs.model, tapped))
        tell("following it")
        led = follow(tensors)
        found = {key: sketch(tensor) for key, tensor in tensors.items()}
        judged = dict(_rows(led, free, found, wanted, paired if tapped.drew else {}))
        judged.update(_weight_rows(led, free, theirs, tapped, wanted))
        rows = {key: row for key, row in judged.items() if row is not None}
        floors = {key: _floor(key, led) * eps for key in rows}
        for seed in range(_MOST_SHAKES):
            for sign in (1, -1):
                tell(f"learning how far rounding goes, round {seed + 1}")
                shaken = follow(tensors, sign * _SHAKE * eps, seed).sketches
                for key, row in rows.items():
                    moved = max(0.0, distance(led.sketches.get(key), shaken.get(key)))
                    rows[key] = row._replace(limit=max(row.limit, 2 * moved + floors[key]))
            if not any(row.limit < row.error < math.inf for row in rows.values()):
                break
    finally:
        tell("")
    fusion = _untapped_rows(free.ends, tapped, untapped, eps)
    return Comparison([*rows.values(), *fusion], [str(k) for k in judged if k not in rows], eps)


def _check(ours: Run, theirs: Run, eps: object) -> None:
    if TORCH_VERSION < (2, 11):
        raise RuntimeError(f"compare needs torch 2.11 or later; this is {torch.__version__}.")
    if not all(map(callable, (ours.step, theirs.step, theirs.rename))):
        raise TypeError("compare takes functions as step, other_step and rename: lambda m: m(x).")
    if eps is not None and not (isinstance(eps, numbers.Real) and 0 < float(eps) < 1):
        raise ValueError(f"compare takes an eps between 0 and 1, such as 2**-7; got {eps!r}.")
    for model in (ours.model, theirs.model):
        is_split = any(is_dtensor(p) or is_split_by_zero(p) for p in model.parameters())
        if is_split or has_sharded_module(model):
            raise ValueError(
                "compare cannot run a model that FSDP, ZeRO or DTensor has sharded. Give it a "
                "whole copy."
            )


def _modules_of(run: Run) -> dict[str, nn.Module]:
    found: dict[str, nn.Module] = {}
    for path, module in select(run.model, "*", "compare", True):
        if not isinstance(new := run.rename(path), str):
            raise TypeError(f"compare's rename must return a path; for {path!r} it gave {new!r}.")
        if found.setdefault(new, module) is not module:
            raise ValueError(f"compare's rename maps two paths to {new!r}; one is {path!r}.")
    return found


def _progress() -> Callable[[str], None]:
    """On a terminal, a comparison that takes a while says what it is doing."""
    start = time.monotonic()

    def tell(doing: str) -> None:
        if sys.stderr.isatty() and time.monotonic() - start > 1:
            print(f"\r\033[K{doing and 'compare: ' + doing}", end="", file=sys.stderr, flush=True)

    return tell


def _eps_of(model: nn.Module, ends: Ends) -> float:
    weights = [weight for weight in model.parameters() if weight.is_floating_point()]
    found = [_FINEST, ends.autocast_eps, *[torch.finfo(weight.dtype).eps for weight in weights]]
    on_cuda = [weight for weight in weights if weight.is_cuda and weight.dtype is torch.float32]
    cudnn: Any = torch.backends.cudnn
    settings = [torch.backends.cuda.matmul] if on_cuda else []
    settings += [cudnn.conv] * any(weight.dim() > 2 for weight in on_cuda)
    settings += [cudnn.rnn for m in model.modules() if on_cuda and isinstance(m, nn.RNNBase)]
    return max(found + [_TF32 for setting in settings if setting.fp32_precision == "tf32"])


def _rows(
    led: Pass, free: Pass, theirs: dict[Key, Sketch], wanted: Modules, drawing: Modules
) -> Judged:
    """Of the tensors at the edges. A result without a counterpart is a difference.

    `drawing` holds the other model's modules, if its step has drawn random numbers.
    """
    for key, ours in led.sketches.items():
        if key.call == WEIGHT or not (key.path is None or key.path in wanted):
            continue
        if key.path is None or fits(ours, theirs.get(key)):
            path, drew = led.makers[key]
            # Only the reference is seen to draw. The other may if it alone is in training mode.
            drew |= path in drawing and drawing[path].training > wanted[path].training
            yield key, _row(key, Maker(path, drew), ours, free.sketches.get(key), theirs.get(key))
        else:
            yield key, None


def _weight_rows(led: Pass, free: Pass, theirs: Run, tapped: Ends, wanted: Modules) -> Judged:
    others = theirs.weights()
    for key, weight in led.run.weights().items():
        other, around = others.get(key), _paths_around(key)
        trains = weight.requires_grad or (other is not None and other.requires_grad)
        if not (trains and any(path in wanted for path in around)):
            continue
        called = [p for p in around if p in led.paired and Key(p, "output") in led.sketches]
        maker = Maker(called[0] if called else None)
        if other is None or not distance(sketch(weight), sketch(other)) <= _SAME_WEIGHTS:
            yield key, None
        elif weight.requires_grad != other.requires_grad:
            note = "it trains in only one of the models"
            yield key, Row(str(key), maker.module, math.inf, 0.0, math.inf, note)
        else:
            yield key, _row(key, maker, led.sketches[key], free.sketches[key], tapped.sketches[key])


def _paths_around(key: Key) -> list[str]:
    """The innermost first."""
    parts = (key.path or "").split(".")
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _row(key: Key, maker: Maker, led: Sketch, free: Sketch | None, theirs: Sketch | None) -> Row:
    note = "it may have drawn other random numbers" if maker.drew else ""
    return Row(str(key), maker.module, distance(led, theirs), 0.0, distance(free, theirs), note)


def _floor(key: Key, led: Pass) -> float:
    """The least limit, in units of eps.

    A kernel may add up a weight's gradient in the narrow dtype, as for a norm or an embedding. That
    error grows with the root of the sum's length, and no shake of the inputs imitates it.
    """
    ours, output = led.sketches.get(key), led.sketches.get(Key(key.path, "output"))
    if ours is None or not ours.is_inexact:
        return 0
    if key.call != WEIGHT or output is None:
        return _FLOOR
    return _FLOOR + math.sqrt(math.prod(output.shape) / max(1, math.prod(ours.shape))) / 2


def _untapped_rows(free: Ends, tapped: Ends, untapped: Ends, eps: float) -> Iterator[Row]:
    """Taps change what a compiler fuses, and so can hide a fault of it."""
    note = "it differs only without taps" + ", or drew other random numbers" * tapped.drew
    for label, is_gradient in (("result untapped", False), ("weights.grad untapped", True)):
        runs = [ends.sketches for ends in (free, tapped, untapped)]
        keys = [
            key
            for key, found in tapped.sketches.items()
            if key.is_gradient == is_gradient and all(fits(found, run.get(key)) for run in runs)
        ]
        if keys:
            ours, seen, unseen = (_joined([run[key].vector for key in keys]) for run in runs)
            limit = 4 * distance(ours, seen) + _FLOOR * eps
            if not math.isnan(limit):  # or other rows have told of the NaN
                yield Row(label, "", distance(seen, unseen), limit, distance(ours, unseen), note)


def _joined(vectors: list[Tensor]) -> Sketch:
    return Sketch((), True, torch.cat(vectors))
