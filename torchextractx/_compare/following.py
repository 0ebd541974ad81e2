"""An eager pass of the reference that goes on, at each edge, with the other model's tensor."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from torchextractx._compare.sketches import Sketch, is_mask, is_ordinary, sketch
from torchextractx._compare.steps import Key, Named, Run, random_state, run_step, tap_edges
from torchextractx._contexts.calls import is_recomputing
from torchextractx._contexts.lookup import get_context
from torchextractx._torch.trees import is_inexact

# For each path and name that has a gradient, the calls that ran with gradients on.
Graded: TypeAlias = dict[str, dict[str, set[int]]]

_NOISE_PERIOD = 65521


class Maker(NamedTuple):
    """The code that made a tensor."""

    module: str | None  # None is the step
    drew: bool = False  # random numbers


@dataclasses.dataclass
class Pass:
    """One run of the reference's step. The constructor runs it, and fills `sketches`."""

    run: Run
    modules: Mapping[str, nn.Module]
    paired: Container[str]
    theirs: Mapping[Key, Tensor]
    shake: float = 0.0  # the relative noise that each tensor gets
    seed: int = 0  # picks its direction

    def __post_init__(self) -> None:
        self.paths = {id(module): path for path, module in self.modules.items()}
        self.sketches: dict[Key, Sketch] = {}  # in the order of time
        self.makers: dict[Key, Maker] = {}
        self.graded: Graded = {}
        self.running: list[str | None] = [None]  # the paired modules, the innermost last
        self.random_state: Tensor | None = None
        self.calls_with_gradients: dict[tuple[str | None, str], set[int]] = {}
        self.unreached: dict[Key, Sketch] = {}
        taps = tap_edges(self.run.model, [*self.modules.values()], self.see)
        with taps, torch.compiler.set_stance("force_eager"):
            self.ends = run_step(self.run, lambda named: self.at_edge(None, named, None, None))
        for key, value in self.unreached.items():
            self.sketches.setdefault(key, value._replace(vector=torch.zeros_like(value.vector)))
        self.sketches |= {k: found for k, found in self.ends.sketches.items() if k.is_gradient}

    def see(self, module: nn.Module, side: str, named: Named) -> list[Tensor]:
        path, before = self.paths[id(module)], self.running[-1]
        if path in self.paired and not is_recomputing():
            self.running.append(path) if side == "input" else self.running.pop()
        return self.at_edge(path, named, before, self.running[-1])

    def at_edge(
        self, path: str | None, named: Named, before: str | None, after: str | None
    ) -> list[Tensor]:
        """The code of the module `before` has made the values, and that of `after` gets them."""
        context, state = get_context(self.run.model), random_state()
        drew = self.random_state is not None and not state.equal(self.random_state)
        self.random_state = state if path in self.paired else self.random_state
        calls = context.get(("compare", path), {})  # shared, so that a checkpoint rewinds it
        context.put(("compare", path), calls | {name: calls.get(name, 0) + 1 for name, _ in named})
        swapped = []
        for name, tensor in named:
            key, at_gradient = (Key(path, name, calls.get(name, 0), flag) for flag in (False, True))
            self.makers.setdefault(key, Maker(before, drew))
            self.makers.setdefault(at_gradient, Maker(after))
            swapped.append(x := self.swap(key, tensor))
            with_gradients = self.calls_with_gradients.setdefault((path, name), set())
            with_gradients.update([key.call] * torch.is_grad_enabled())
            if x.requires_grad and path is not None:
                self.graded.setdefault(path, {})[name] = with_gradients
                self.unreached[at_gradient] = self.sketches[key]
                x.register_hook(functools.partial(self.swap_gradient, at_gradient))
        return swapped

    def swap_gradient(self, key: Key, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else self.swap(key, gradient)

    def swap(self, key: Key, ours: Tensor) -> Tensor:
        """Note `ours`, and return a tensor with its graph and the other model's values."""
        self.sketches[key], theirs = sketch(ours), self.theirs.get(key)
        result = ours.clone()
        values = result.detach()
        if values.layout is not torch.strided:
            return result
        if theirs is not None and (theirs.shape, is_inexact(theirs)) == self.sketches[key][:2]:
            theirs = theirs.to(values.device)
            # A NaN would make all later rows differ, and a narrower dtype has another mask.
            values.copy_(theirs if is_ordinary(theirs) else theirs.where(_usable(theirs), values))
        if self.shake and is_inexact(values):
            change = values * self.noise(key, values)
            values.add_(change if is_ordinary(values) else change.where(_usable(values), 0))
        return result

    def noise(self, key: Key, like: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode(), self.seed))
        drawn = torch.rand(min(like.numel() + 1, _NOISE_PERIOD), generator=generator, device="cpu")
        period = ((2 * drawn - 1) * self.shake).to(like)
        return period.repeat(like.numel() // len(period) + 1)[: like.numel()].view(like.shape)


def _usable(x: Tensor) -> Tensor:
    return x.isfinite() & ~is_mask(x)
