"""Giving tensors a gradient when backward passes some other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torchextractx._torch.trees import pytree

T = TypeVar("T")
Seeds = Callable[[], Sequence[Tensor]]


def seed_from(output: T, targets: Sequence[Tensor], seeds: Seeds) -> T | None:
    """`output` again, but backward through it also gives `targets` the gradients `seeds()`.

    None if `output` holds no floating-point tensor that could carry them.
    """
    leaves, spec = pytree.tree_flatten(output)
    floats = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    carriers = [index for index in floats if leaves[index].requires_grad] or floats
    if not carriers:
        return None
    seeded = _Seed.apply(seeds, len(targets), *targets, *[leaves[index] for index in carriers])
    for index, tensor in zip(carriers, seeded, strict=True):
        leaves[index] = tensor
    return pytree.tree_unflatten(leaves, spec)


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, seeds: Seeds, targets: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        vars(ctx)["seeds"] = seeds
        # An input returned as it is would be a view that later layers may not change in place.
        return tuple(output.detach() for output in tensors[targets:])

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor | None) -> Any:
        return None, None, *vars(ctx)["seeds"](), *gradients
