"""One seeded run of the user's step that leaves no trace, and the taps at the modules' edges."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from torchextractx._attach.tap import quiet_tap
from torchextractx._compare.sketches import Sketch, sketch
from torchextractx._contexts.calls import add_metric
from torchextractx._contexts.extra import ExtraContext
from torchextractx._python.handle import Handle
from torchextractx._torch.autograd import version_of
from torchextractx._torch.modules import key_under, parameters_of
from torchextractx._torch.trees import named_results, tensors_in, with_tensors_replaced

Named: TypeAlias = list[tuple[str, Tensor]]
# Is shown a module and its "input" or "output" tensors, and returns the ones to go on with.
See: TypeAlias = Callable[[nn.Module, str, Named], list[Tensor]]

WEIGHT = -1  # in place of a call's number
_AUTOCAST = "compare:eps"


class Key(NamedTuple):
    path: str | None  # None for what the step returns
    name: str
    call: int = 0
    is_gradient: bool = False

    def __str__(self) -> str:
        call = f"#{self.call}" if self.call > 0 else ""
        return key_under(self.path or "", self.name) + call + ".grad" * self.is_gradient


class Run(NamedTuple):
    model: nn.Module
    step: Callable[[Any], object]
    rename: Callable[[str], str] = str  # gives the reference's path

    def weights(self) -> dict[Key, nn.Parameter]:
        found = parameters_of(self.model)
        return {Key(self.rename(path), name, WEIGHT, True): weight for path, name, weight in found}


class Ends(NamedTuple):
    sketches: dict[Key, Sketch]  # of the step's results, and of the weights' gradients
    autocast_eps: float
    drew: bool  # random numbers


def _as_they_are(named: Named) -> list[Tensor]:
    return [tensor for _, tensor in named]


def run_step(
    run: Run,
    see_results: Callable[[Named], list[Tensor]] = _as_they_are,
    read: Callable[[ExtraContext], None] = lambda context: None,
) -> Ends:
    """Forward and backward. `read` gets the context before it closes."""
    with _restoring(run.model), _seeded(), ExtraContext(run.model) as context:
        start = random_state()
        named = named_results("result", run.step(run.model), (), with_exact=True)
        if not named:
            raise ValueError("compare has nothing to compare: the step must return tensors.")
        if roots := [result for result in see_results(named) if result.requires_grad]:
            generator = torch.Generator().manual_seed(0)
            torch.autograd.backward(roots, [_start_for(root, generator) for root in roots])
        read(context)
        # Reading them prevents the warning about unread losses, which a step may well leave out.
        context.losses  # noqa: B018
        sketches = {Key(None, name): sketch(result) for name, result in named}
        for key, w in run.weights().items():
            if w.requires_grad:
                sketches[key] = sketch(torch.zeros_like(w) if w.grad is None else w.grad)
        eps = float(context.get_metrics().get(_AUTOCAST, 0))
        return Ends(sketches, eps, not start.equal(random_state()))


def random_state() -> Tensor:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpus])


def _start_for(root: Tensor, generator: torch.Generator) -> Tensor:
    """The gradient that backward starts from: random numbers that every dtype holds exactly.

    Ones would not do, since the gradient of a softmax's or a norm's sum is zero.
    """
    drawn = torch.randn(root.shape, generator=generator, device="cpu").bfloat16()
    return drawn.to(root) if root.dim() else torch.ones_like(root)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.accelerator.device_count())))
        stack.callback(random.setstate, random.getstate())
        torch.manual_seed(0)
        random.seed(0)
        if (numpy := sys.modules.get("numpy")) is not None:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(0)
        yield


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                stack.callback(setattr, module, name, buffer)
                stack.callback(buffer.data.copy_, buffer.detach().clone())
        yield


@contextlib.contextmanager
def refusing_updates(model: nn.Module) -> Iterator[None]:
    before = [(weight, weight.detach().to("cpu", copy=True)) for weight in model.parameters()]
    try:
        yield
    finally:
        changed = [
            (weight, old)
            for weight, old in before
            if not (torch.equal(new := weight.cpu(), old) or new.allclose(old, 0, 0, True))
        ]
        for weight, old in changed:
            weight.data.copy_(old)
    if changed:
        raise ValueError(
            "compare runs the step several times, so it must not change the weights. Have it "
            "return the loss, and leave out backward and the optimizer."
        )


def tap_edges(model: nn.Module, modules: list[nn.Module], see: See) -> Handle:
    """Pass all that the modules take and return through `see`."""
    lent: dict[int, tuple[Tensor, Tensor, int]] = {}  # each with its original and its version

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A module may change a list or a dict that it is given, so those are not copied.
        given = {
            k: v for k, v in [*enumerate(args), *kwargs.items()] if isinstance(v, (Tensor, tuple))
        }
        named = named_results("input", given, (), with_exact=True)
        old, new = [x for _, x in named], see(module, "input", named)
        for original, x in zip(old, new, strict=True):
            if torch.is_autocast_enabled(kind := x.device.type):
                eps = torch.finfo(torch.get_autocast_dtype(kind)).eps
                add_metric(module, _AUTOCAST, eps, "max")
            if x is not original and not torch.compiler.is_compiling():
                lent[id(x)] = x, original, version_of(x)
        given = {key: with_tensors_replaced(value, old, new) for key, value in given.items()}
        args = tuple([given.get(index, arg) for index, arg in enumerate(args)])
        return args, {key: given.get(key, value) for key, value in kwargs.items()}

    def after(module: nn.Module, args: object, kwargs: object, output: object) -> object:
        for argument in [] if torch.compiler.is_compiling() else tensors_in((args, kwargs)):
            x, original, version = lent.pop(id(argument), (argument, argument, 0))
            if x is not original and version_of(x) != version:  # the module changed it in place
                original.copy_(x)
        named = named_results("output", output, (args, kwargs), with_exact=True)
        return with_tensors_replaced(output, [x for _, x in named], see(module, "output", named))

    return quiet_tap(model, modules, after, before)
