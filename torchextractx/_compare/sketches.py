"""Short vectors that keep the distances between tensors, so that no pass keeps its own tensors."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchextractx._torch.trees import is_inexact

_LENGTH = 4093  # a prime, so that it does not line up with a tensor's rows
_ROWS_AT_ONCE = 256


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    is_inexact: bool
    vector: Tensor


def sketch(tensor: Tensor) -> Sketch:
    """The elements in rows of one length, added up with random signs. A short tensor is exact."""
    x = tensor.detach().to_dense()
    x = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten()
    length, generator = max(1, min(len(x), _LENGTH)), torch.Generator().manual_seed(0)
    vector = torch.zeros(length, dtype=torch.float64, device="cpu")
    with torch.autocast(x.device.type, enabled=False):
        for part in x.split(_ROWS_AT_ONCE * length):
            wide = part if part.dtype is torch.float64 else part.float()
            if not is_ordinary(part):  # each dtype has its own way to write a mask
                wide = wide.masked_fill(is_mask(part), -1)
            if len(wide) % length:
                wide = torch.nn.functional.pad(wide, (0, -len(wide) % length))
            rows = wide.view(-1, length)
            signs = torch.randint(2, (len(rows),), generator=generator, device="cpu") * 2 - 1
            vector += torch.mv(rows.T, signs.to(rows)).cpu()
    return Sketch(tuple(tensor.shape), is_inexact(tensor), vector)


def is_mask(x: Tensor) -> Tensor:
    return x <= 0.99 * torch.finfo(x.dtype).min


def is_ordinary(x: Tensor) -> bool:
    """Whether it has no NaN, infinity or mask."""
    if not (x.is_floating_point() and x.numel()):
        return True
    low, high = torch.aminmax(x)
    return bool(high.isfinite() & ~is_mask(low))


def fits(ours: Sketch | None, theirs: Sketch | None) -> bool:
    return ours is not None and theirs is not None and ours[:2] == theirs[:2]


def distance(ours: Sketch | None, theirs: Sketch | None) -> float:
    """Relative to the size of `ours`. NaN if they cannot be compared."""
    if ours is None or theirs is None or ours.vector.shape != theirs.vector.shape:
        return math.nan
    gap = float((ours.vector - theirs.vector).norm() / ours.vector.norm().clamp(min=1e-30))
    return gap if fits(ours, theirs) else math.nan
