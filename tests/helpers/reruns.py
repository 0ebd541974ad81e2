"""Ways to run a forward again, each with the one trait of its library that matters here."""

import itertools

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


def run_again(function, x, gradient):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        function(x).backward(gradient)
    return x.grad


class Offloading(torch.autograd.Function):
    """A reentrant checkpoint that keeps its function under a name of its own, like Unsloth's."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.block, ctx.x = function, x.detach()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return None, run_again(ctx.block, ctx.x, gradient)


class WithSetup(Offloading):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.block, ctx.x = inputs[0], inputs[1].detach()


class Reversed(torch.autograd.Function):
    """Runs its layers again one by one, the last first, as a reversible network does."""

    @staticmethod
    def forward(ctx, layers, x):
        ctx.steps = []
        for layer in layers:
            ctx.steps.append((layer, x.detach()))
            x = layer(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        for layer, x in reversed(ctx.steps):
            gradient = run_again(layer, x, gradient)
        return None, gradient


def deferred(function, x):
    """Recomputes in the hook of a later tensor, like Megatron's `CheckpointWithoutOutput`."""
    again = {}

    class Deferred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

        @staticmethod
        def backward(ctx, gradient):
            again.pop("y").backward(gradient)
            return again.pop("x").grad

    def recompute(gradient):
        with torch.enable_grad():
            again["x"] = x.detach().requires_grad_()
            again["y"] = function(again["x"])

    later = 1 * Deferred.apply(x)
    if later.requires_grad:
        later.register_hook(recompute)
    return later


def plain(function, x):
    return function(x)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def non_reentrant(function, x):
    return checkpoint(function, x, use_reentrant=False)


TORCH = {"reentrant": reentrant, "non-reentrant": non_reentrant}
UNKNOWN = {"offloading": Offloading.apply, "setup_context": WithSetup.apply, "deferred": deferred}


def by_saved_hooks(function, x):
    """Another library's non-reentrant checkpoint, or on an old release torch's own."""
    if torch.__version__ < "2.8":
        return non_reentrant(function, x)
    saved, numbers = [], itertools.count()

    def unpack(number):
        if not saved:
            with torch.enable_grad(), saved_tensors_hooks(saved.append, lambda _: None):
                function(x)
        return saved[number].detach()

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(x)
