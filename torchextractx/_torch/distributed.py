"""DDP, FSDP, DataParallel, pipelines and DTensor."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from torchextractx._torch.frames import callers

_PIPELINE_STAGE = "torch.distributed.pipelining.stage"


def inferring_pipeline_shapes() -> bool:
    """Whether this is the extra forward that a pipeline stage runs before its first step."""
    return _PIPELINE_STAGE in sys.modules and any(
        frame.f_code.co_name.endswith("_inference")
        and frame.f_globals.get("__name__") == _PIPELINE_STAGE
        for frame in callers()
    )


def in_early_pipeline_stage() -> bool:
    """Whether a schedule is running the forward of a stage that has no loss function."""
    return _PIPELINE_STAGE in sys.modules and any(
        frame.f_code.co_name == "forward_one_chunk" and not frame.f_locals["self"].is_last
        for frame in callers()
    )


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def ddp_parameters(ddp: Any) -> list[torch.nn.Parameter]:
    """The parameters whose gradients `ddp` averages."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


# The method of DDP that receives the wrapped module's output; torch 2.0 has none.
DDP_OUTPUT_METHOD = "_post_forward"


def is_fsdp_class(cls: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)


def is_fsdp_hook(hook: object) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith("torch.distributed.") and "fsdp" in home


# The method by which `nn.DataParallel` has a module make a shallow copy of itself.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "device_mesh")


def mesh_of(value: Any) -> tuple[int, ...] | None:
    return tuple(value.device_mesh.mesh.flatten().tolist()) if is_dtensor(value) else None
