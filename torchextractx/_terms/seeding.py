"""Giving tensors a gradient when backward passes some other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchextractx._torch.autograd import refuse_compiled_autograd
from torchextractx._torch.frames import is_dynamo_compiling
from torchextractx._torch.trees import floating_tensors, with_tensors_replaced

T = TypeVar("T")
Seeds = Callable[[], Sequence[Tensor | None]]


def seed_from(output: T, targets: Sequence[Tensor], seeds: Seeds, subject: str) -> T | None:
    """`output` again, but backward through it also gives `targets` the gradients `seeds()`.

    None if `output` holds no floating-point tensor that could carry them. `subject` begins the
    message if backward has to be refused.
    """
    floats = list({id(tensor): tensor for tensor in floating_tensors(output)}.values())
    carriers = [tensor for tensor in floats if tensor.requires_grad] or floats
    if not carriers:
        return None
    seeded = _Seed.apply(seeds, subject, len(targets), *targets, *carriers)
    return with_tensors_replaced(output, carriers, list(seeded))


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seeds: Seeds, subject: str, targets: int, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.seeds, ctx.subject = seeds, subject
        # An input returned as it is would be a view that later layers may not change in place.
        return tuple(output.detach() for output in tensors[targets:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        # Taken first, so that a refusal is not followed by a report that backward never came.
        seeds = () if is_dynamo_compiling() else ctx.seeds()
        refuse_compiled_autograd(ctx.subject, "Run this backward without it")
        return None, None, None, *seeds, *gradients
