"""Every private Lightning name that the callback needs.

`LightningModule.log` cannot serve. It repeats a step's value at every later logging step, also
when the term is no longer recorded, and at the end of an epoch it knows no dataloader.
"""

from __future__ import annotations

from typing import Any

import torch


def is_logging_step(trainer: Any) -> bool:
    """Whether Lightning writes to its loggers after the training batch that is ending."""
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def evaluation_suffixes(trainer: Any) -> list[str]:
    """What Lightning appends to the keys of each dataloader of the running evaluation."""
    loop = trainer._active_loop
    if loop._is_sequential and loop.num_dataloaders > 1:
        return [f"/dataloader_idx_{index}" for index in range(loop.num_dataloaders)]
    return [""]


def logged_keys(trainer: Any, suffix: str = "") -> set[str]:
    """The keys of the running loop's `self.log` calls."""
    metas = [result.meta for result in trainer._results.values()]
    names = {meta.forked_name(on_step) for meta in metas for on_step in (False, True)}
    return {name + suffix for name in names.union(meta.name for meta in metas)}


def log_training(trainer: Any, entry: dict[str, float]) -> None:
    trainer._logger_connector.log_metrics(_show_to_callbacks(trainer, entry))


def log_evaluation(trainer: Any, entry: dict[str, float], dataloader: int) -> None:
    """Add to the dataloader's results, which Lightning goes on to log, print and return."""
    results = trainer._active_loop._logged_outputs
    results[min(dataloader, len(results) - 1)].update(_show_to_callbacks(trainer, entry))


def _show_to_callbacks(trainer: Any, entry: dict[str, float]) -> dict[str, torch.Tensor]:
    # Callbacks move what they monitor to the device, and MPS has no float64.
    dtype = torch.float32 if trainer.strategy.root_device.type == "mps" else torch.float64
    tensors = {key: torch.tensor(value, dtype=dtype, device="cpu") for key, value in entry.items()}
    trainer._logger_connector._callback_metrics.update(tensors)
    return tensors
