"""What the tap handles that 0.3.0 saved call when they are removed."""

from __future__ import annotations

from torch import nn

from torchextractx._attach.firing import Tap
from torchextractx._attach.site import Site, records_inside
from torchextractx._attach.upkeep import remove_taps
from torchextractx._torch.modules import fast_path_switch


def remove(site: Site, tap: Tap) -> None:
    """That release had one of these for each module."""
    tap.lists = [site.taps]
    remove_taps([tap])


def restore_fusion(layers: list[nn.TransformerEncoderLayer]) -> None:
    """That release turned a layer's fused kernel off for as long as a child had a tap."""
    for layer in layers:
        if "_fusable_without_taps" in vars(layer) and not records_inside(layer):
            setattr(layer, str(fast_path_switch(layer)), vars(layer).pop("_fusable_without_taps"))
