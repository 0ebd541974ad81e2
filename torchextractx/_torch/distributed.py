"""DDP, FSDP, DeepSpeed's engine, DataParallel and DTensor.

A wrapper decides from its forward's output which parameters take part in backward. The private
calls here can go once DDP and FSDP have a public way to declare further outputs. Classes are
matched by name, so that they need not be imported.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchextractx._torch.gradient_hooks import unseen_by_modes
from torchextractx._torch.version import TORCH_VERSION

# The method of DDP that receives the wrapped module's output; torch 2.0 has none.
DDP_OUTPUT_METHOD = "_post_forward"


# Returns the DDP wrapper whose forward is running. It is called for every recorded loss, and a
# `partial` is cheaper to call than a Python function.
running_ddp: Callable[[], DistributedDataParallel | None] = functools.partial(
    getattr, DistributedDataParallel, "_active_ddp_module"
)


def ddp_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The parameters whose gradients `ddp` averages."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def ddp_will_reduce(ddp: DistributedDataParallel) -> bool:
    """False under `no_sync()`."""
    return ddp.require_backward_grad_sync


_SHARDING = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")


def any_sharded(classes: Iterable[type]) -> bool:
    """Whether one is a class that `fully_shard` made, FSDP1's wrapper or DeepSpeed's engine.

    A cache would keep modules alive: a parametrized one has a class of its own, which holds it.
    """
    return any([base.__name__ in _SHARDING for cls in classes for base in cls.__mro__])


def is_split_by_zero(parameter: Tensor) -> bool:
    """Stage 3 splits the weight. Stages 1 and 2 take its `.grad` away."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def is_deepspeed_engine(cls: type) -> bool:
    return any([base.__name__ == "DeepSpeedEngine" for base in cls.__mro__])


def scale_like_deepspeed(engine: nn.Module, tensors: list[Tensor]) -> None:
    """For a plain `loss.backward()`, the engine divides the gradient at its outputs by the number
    of accumulation steps. Releases that allow only `engine.backward(loss)` have no such hook."""
    if (divide := getattr(engine, "_backward_prologue_per_tensor", None)) is not None:
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(divide)


def is_fsdp1(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def show_to_fsdp1(wrapper: nn.Module, outputs: object) -> None:
    """Have `wrapper` gather its parameters before backward passes any tensor in `outputs`.

    Its forward has just done so for what it returned, and `outputs` must hold that again.
    """
    from torch.distributed.fsdp._runtime_utils import _register_pre_backward_hooks

    handle: Any = wrapper._handles if TORCH_VERSION < (2, 1) else wrapper._handle
    handles = handle if isinstance(handle, list) else [handle] if handle else []
    # A checkpoint recomputes while the parameters are gathered for backward already.
    if not any(each._training_state.name == "BACKWARD_PRE" for each in handles):
        _register_pre_backward_hooks(wrapper, wrapper, outputs, handle)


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


def global_value(value: Any) -> Tensor:
    """A DTensor as a plain tensor, with its gradient. This may be a collective."""
    whole = value.full_tensor()
    extremes = [getattr(each, "reduce_op", None) in ("max", "min") for each in value.placements]
    if not (any(extremes) and value.is_floating_point()):
        return whole
    from torch.distributed.tensor import Partial

    # Whether a backend's maximum keeps a NaN depends on the order of the ranks.
    pairs = zip(value.placements, extremes, strict=True)
    summed = [Partial() if is_extreme else placement for placement, is_extreme in pairs]
    own = value.detach().to_local().isnan().to(value.dtype)
    flags = type(value).from_local(
        own, value.device_mesh, summed, shape=value.shape, stride=value.stride()
    )
    return whole.masked_fill(flags.full_tensor() > 0, math.nan)


def accept_dtensor_gradient(result: Tensor) -> None:
    """Let `result`, a plain tensor, be added to a DTensor. Torch allows that for a scalar, but
    then hands it a DTensor as its gradient, which the operations behind it cannot take."""
    if result.grad_fn is not None:
        result.register_hook(
            lambda gradient: global_value(gradient) if is_dtensor(gradient) else None
        )


def ranks_along(mesh: Any, axis: str) -> tuple[int, ...]:
    """The ranks that differ from this one only on that axis of `mesh`. Empty without it."""
    if mesh is None or axis not in (mesh.mesh_dim_names or ()):
        return ()
    return tuple(mesh[axis].mesh.tolist())


def mesh_of(value: object) -> tuple[int, ...] | None:
    """The ranks that hold `value`, if it is a DTensor."""
    tensor: Any = value
    return tuple(tensor.device_mesh.mesh.flatten().tolist()) if is_dtensor(value) else None


def holders_of(value: Any) -> tuple[int, ...] | None:
    """The ranks whose `local_part` of a DTensor has the same elements as this rank's."""
    if not is_dtensor(value):
        return None
    with unseen_by_modes():  # a trace would fake the mesh
        ranks = value.device_mesh.mesh.tolist()
    found = [ranks]
    for placement, here in zip(value.placements, value.device_mesh.get_coordinate(), strict=True):
        is_whole = placement.is_replicate() or placement.is_partial()
        found = [part for whole in found for part in (whole if is_whole else [whole[here]])]
    return tuple(found)


def placements_of(value: Any) -> Sequence[Any] | None:
    return value.placements if is_dtensor(value) else None


def local_part(tensor: Any, placements: Sequence[Any] | None = None) -> Tensor:
    """This rank's elements of a DTensor, detached. Any other tensor is returned as it is.

    The DTensor is laid out by `placements` first, by default its own. Partial sums are added up,
    which is a collective.
    """
    if not is_dtensor(tensor):
        return tensor
    tensor = tensor.detach()
    wanted = _without_partial_sums(tensor.placements if placements is None else placements)
    if wanted != list(tensor.placements):
        tensor = tensor.redistribute(placements=wanted)
    return tensor.to_local()


def _without_partial_sums(placements: Sequence[Any]) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if placement.is_partial() else placement for placement in placements]


def rebuilder_like(value: Any) -> Callable[[Tensor], Tensor]:
    """Undoes `local_part` for a tensor like the DTensor `value`, which it does not keep alive."""
    return functools.partial(
        type(value).from_local,
        device_mesh=value.device_mesh,
        placements=_without_partial_sums(value.placements),
        shape=value.shape,
        stride=value.stride(),
    )


def with_local_part(value: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A DTensor like `value`, with this rank's elements changed."""
    return rebuilder_like(value)(change(value.to_local()), placements=value.placements)  # type: ignore[call-arg]
