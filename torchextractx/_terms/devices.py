"""Combining tensors that lie on different devices, without waiting for any of them."""

from __future__ import annotations

import torch
from torch import Tensor


def widest_float(device: torch.device) -> torch.dtype:
    """MPS and some XPUs have no float64."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def moved(value: Tensor, device: torch.device) -> Tensor:
    if value.device == device:
        return value
    if value.dtype == torch.float64:
        value = value.to(widest_float(device))
    # MPS would read from the source later, by when a temporary has been freed.
    return value.to(device, non_blocking=device.type not in ("cpu", "mps"))


def common_device(values: list[Tensor]) -> torch.device:
    """Numbers are recorded on the CPU and replicas on their own devices; the first other wins."""
    for value in values:
        if value.device.type != "cpu":
            return value.device
    return values[0].device


def on_one_device(values: list[Tensor]) -> list[Tensor]:
    device = common_device(values)
    return [moved(value, device) for value in values]


def stack(values: list[Tensor]) -> Tensor:
    return torch.stack(on_one_device(values))


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Streams:
    """The CUDA streams on which some tensors were made. The user orders those streams before
    reading, but not before we fold, so tensors from several streams are never folded."""

    are_mixed = False

    def __init__(self) -> None:
        self.first: dict[torch.device, object] = {}

    def note(self, device: torch.device) -> None:
        stream = torch.cuda.current_stream(device)
        self.are_mixed |= self.first.setdefault(device, stream) != stream
