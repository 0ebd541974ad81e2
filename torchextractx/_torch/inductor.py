"""What this package asks of Inductor.

This file can go once there are public ways to say that an output must not share its memory, and
that a graph must draw the random numbers of eager code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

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


@contextlib.contextmanager
def compiling_for_comparison() -> Iterator[None]:
    """Graphs draw the random numbers of eager code. And new taps compile anew however often that
    has happened, since past its limit Dynamo would run the model eagerly, and hide its faults."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    with inductor.patch(fallback_random=True), dynamo.patch(recompile_limit=2**16):
        yield
