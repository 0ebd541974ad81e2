"""Every private name of transformers that the mixin needs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import Trainer

# The method that moves a batch to the device. TRL's online trainers also run their rollouts in it.
PREPARE_INPUTS = "_prepare_inputs"


def predicted_labels(trainer: Trainer, batch: object) -> Tensor | None:
    """The labels that the trainer counts for the model's own loss."""
    if not isinstance(batch, Mapping) or not isinstance(labels := batch.get("labels"), Tensor):
        return None
    if "shift_labels" in batch:
        return batch["shift_labels"]
    # A causal model predicts no first token. Older releases of transformers count it all the same.
    return labels[..., 1:] if getattr(trainer, "_loss_shifts_labels", False) else labels
