"""Every private Lightning name that the callback needs.

`LightningModule.log` cannot serve. It repeats a step's value at every later logging step, also
when the term is no longer recorded, and at the end of an epoch it knows no dataloader.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from torchextractx._terms.devices import widest_float

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes to its loggers after the training batch that is ending."""
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or vars(trainer)["fast_dev_run"])


def evaluation_suffixes(trainer: Trainer) -> list[str]:
    """What Lightning appends to the keys of each dataloader of the running evaluation."""
    loop: Any = trainer._active_loop
    if loop._is_sequential and loop.num_dataloaders > 1:
        return [f"/dataloader_idx_{index}" for index in range(loop.num_dataloaders)]
    return [""]


def loader(trainer: Trainer, index: int) -> object:
    """That of the running evaluation, with the sampler that Lightning has given it."""
    loop: Any = trainer._active_loop
    return loop._combined_loader.flattened[index] if loop._is_sequential else None


def logged_keys(trainer: Trainer, suffix: str = "") -> set[str]:
    """The keys of the running loop's `self.log` calls."""
    metas = [result.meta for result in (trainer._results or {}).values()]
    names = {meta.forked_name(on_step) for meta in metas for on_step in (False, True)}
    return {name + suffix for name in names.union(meta.name for meta in metas)}


def position(trainer: Trainer) -> tuple[int, int]:
    """The step and the epoch under which the loggers file the running training batch."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.current_epoch


def log_training(trainer: Trainer, entry: dict[str, float], step: int, epoch: int) -> None:
    values = show_to_callbacks(trainer, entry)
    if values and trainer.loggers:
        trainer._logger_connector._logged_metrics.update(values)
        for logger in trainer.loggers:
            logger.log_metrics({**entry, "epoch": epoch}, step=step)
            logger.save()


def log_evaluation(trainer: Trainer, entry: dict[str, float], dataloader: int) -> None:
    """Add to the dataloader's results, which Lightning goes on to log, print and return."""
    loop: Any = trainer._active_loop
    results = loop._logged_outputs
    results[min(dataloader, len(results) - 1)].update(show_to_callbacks(trainer, entry))


def show_to_callbacks(trainer: Trainer, entry: dict[str, float]) -> dict[str, torch.Tensor]:
    # Callbacks move what they monitor to the device, and MPS has no float64.
    dtype = widest_float(trainer.strategy.root_device)
    tensors = {key: torch.tensor(value, dtype=dtype, device="cpu") for key, value in entry.items()}
    trainer._logger_connector._callback_metrics.update(tensors)
    return tensors
