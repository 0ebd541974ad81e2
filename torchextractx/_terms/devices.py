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
    return value.to(device, non_blocking=device.type != "cpu")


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
