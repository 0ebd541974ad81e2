"""Copies that Inductor does not optimize away.

This file can go once Inductor has a public way to say that an output must not share its memory.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchextractx._torch.frames import is_called_from


def traced_for_inductor() -> bool:
    return is_called_from("torch._inductor.compile_fx")


def lasting_copy(value: Tensor) -> Tensor:
    """A copy of `value` that has memory of its own when the graph returns it.

    Inductor removes a `clone`, and may then return one buffer both as a term and as the module's
    output, which the next layer changes in place. It keeps two negations.
    """
    if not traced_for_inductor() or value.layout is not torch.strided:
        return value.clone()
    if value.dtype is torch.bool:
        return ~~value
    if value.is_floating_point() and value.element_size() == 1:  # float8 has no arithmetic
        return (-(-value.float())).to(value.dtype)  # noqa: B002
    return -(-value)  # noqa: B002
