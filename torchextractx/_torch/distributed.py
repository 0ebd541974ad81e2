"""DDP, FSDP, DataParallel and DTensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

# The method of DDP that receives the wrapped module's output; torch 2.0 has none.
DDP_OUTPUT_METHOD = "_post_forward"


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def ddp_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters whose gradients `ddp` averages."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def ddp_will_reduce(ddp: DistributedDataParallel) -> bool:
    """False under `no_sync()`."""
    return ddp.require_backward_grad_sync


def is_fsdp_class(cls: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)


def is_fsdp_hook(hook: object) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith("torch.distributed.") and "fsdp" in home


def is_sharded(parameter: Tensor) -> bool:
    """Whether FSDP, tensor parallelism or DeepSpeed's ZeRO 3 has split `parameter` over ranks."""
    marks = ("_fsdp_flattened", "_is_flat_param", "ds_id")
    return is_dtensor(parameter) or any(hasattr(parameter, mark) for mark in marks)


# The method by which `nn.DataParallel` has a module make a shallow copy of itself, and the
# attribute that marks such a copy.
REPLICATE_METHOD = "_replicate_for_data_parallel"
REPLICA_MARK = "_is_replica"


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "device_mesh")


def mesh_of(value: object) -> tuple[int, ...] | None:
    """The ranks that hold `value`, if it is a DTensor."""
    tensor: Any = value
    return tuple(tensor.device_mesh.mesh.flatten().tolist()) if is_dtensor(value) else None
