"""Every private torch name that the package uses lies in this folder.

This file has those of the collector. `dynamo` is imported only while Dynamo traces.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

F = TypeVar("F", bound=Callable[..., Any])

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def _find(path: str, default: Any) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return default if found is None else found


is_dynamo_compiling: Callable[[], bool] = _find(
    "compiler.is_dynamo_compiling", _find("_utils.is_compiling", None)
)
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
below_autograd: Any = torch._C._AutoDispatchBelowAutograd

# `FX_STATE[FX_RUNNING]` is true while any thread may be under an FX tracer. It is read inline.
FX_STATE: dict[str, Any] = vars(fx._symbolic_trace)
FX_RUNNING = "CURRENT_PATCHER" if "CURRENT_PATCHER" in FX_STATE else "_is_fx_tracing_flag"
if FX_RUNNING not in FX_STATE:
    FX_STATE = {FX_RUNNING: True}  # slower, since each call then searches the stack, but right

_is_exporting = _find("compiler.is_exporting", lambda: False)
_forward_ad_enabled = torch._C._is_fwd_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_transforms_active = torch._C._are_functorch_transforms_active
_top_saved_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", None)
_functorch: Any = torch._C._functorch

# Whether a non-reentrant checkpoint can be found from inside its first pass.
CHECKPOINTS_VISIBLE = _top_saved_hooks is not None and TORCH_VERSION >= (2, 8)
if not CHECKPOINTS_VISIBLE:
    _top_saved_hooks = lambda _: None  # noqa: E731

_PIPELINE_STAGE = "torch.distributed.pipelining.stage"
_CHECKPOINT = "torch.utils.checkpoint"


def ordinary() -> bool:
    """False if a backward pass, checkpoint, transform, tracer or pipeline may be running."""
    return (
        graph_task_id() == -1
        and _forward_ad_enabled()
        and _top_saved_hooks(True) is None
        and not (_dispatch_modes() or _transforms_active() or _jit_tracing())
        and not FX_STATE[FX_RUNNING]
        and _PIPELINE_STAGE not in sys.modules
    )


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


# Frame evaluation


def never_a_frame(function: F, *, callees: bool = True) -> F:
    """Dynamo may inline `function`, but never compiles it as a frame of its own.

    Eager code between two graphs then calls it like any other eager code. With `callees`, the
    same goes for all that it calls.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(
            action.SKIP, action.SKIP if callees else action.DEFAULT
        )
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def constant_to_dynamo(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def opaque_to_dynamo(function: F) -> F:
    """Make a call of `function` a graph break, without importing Dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_a_frame(function)


def outputs_may_be_overwritten(value: Tensor) -> bool:
    """Whether `value`, fresh from a compiled graph, may lie in a CUDA graph's static memory."""
    return value.is_cuda and "torch._inductor.cudagraph_trees" in sys.modules


# Activation checkpointing


def recomputing() -> bool:
    """Whether a forward is being run again inside backward. A backward hook is no such thing."""
    if graph_task_id() == -1:
        return False
    for frame in _callers():
        source = frame.f_globals.get("__name__")
        if source == "torch.autograd":  # the start of the innermost backward pass
            break
        if source == _CHECKPOINT or frame.f_code.co_name in ("forward", "_call_impl"):
            return True
    return False


def recomputing_saved_tensors() -> bool:
    """Whether the innermost recomputation is a non-reentrant one, which drops its graph."""
    frames = (frame for frame in _callers() if frame.f_globals.get("__name__") == _CHECKPOINT)
    names = (frame.f_code.co_name for frame in frames)
    starts = (name for name in names if name == "backward" or name.startswith("unpack"))
    return graph_task_id() != -1 and next(starts, "backward") != "backward"


def maybe_checkpointed() -> bool:
    return _top_saved_hooks(True) is not None or not _forward_ad_enabled()


def nonreentrant_checkpoints() -> list[Any]:
    """The checkpoints in their first pass, innermost first. Each has a `recompute_fn`."""
    autograd: Any = torch._C._autograd
    stack = []
    try:
        while (hooks := _top_saved_hooks(True)) is not None:
            stack.append(hooks)
            autograd._pop_saved_tensors_default_hooks()
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)
    packers = [pack for pack, _ in stack if getattr(pack, "__module__", None) == _CHECKPOINT]
    captured = [cell.cell_contents for pack in packers for cell in pack.__closure__ or ()]
    return [frame for frame in captured if hasattr(frame, "recompute_fn")]


def function_nodes() -> list[Any]:
    """The nodes, innermost first, of the `autograd.Function`s whose forward is running.

    Only those that backward can reach count. A reentrant checkpoint's has a `run_function`.
    """
    if _forward_ad_enabled() or torch.is_inference_mode_enabled():
        return []
    nodes = []
    for frame in _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, torch.autograd.function.BackwardCFunction) and _reachable(node):
                nodes.append(node)
    return nodes


def _reachable(node: Any) -> bool:
    return any(parent is not None for parent, _ in node.next_functions)


# Tracers and transforms


def fx_tracer() -> fx.Tracer | None:
    """The FX tracer that this thread runs under."""
    if FX_STATE[FX_RUNNING]:
        for frame in _callers():
            if frame.f_code.co_name == "trace" and frame.f_globals is vars(fx._symbolic_trace):
                return frame.f_locals["self"]
    return None


def is_make_fx(tracer: object) -> bool:
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxy_tensor is not None and isinstance(tracer, proxy_tensor.PythonKeyTracer)


def current_trace() -> object | None:
    """An object that stands for the running trace, whose tensors must not outlive it."""
    tracer = fx_tracer()
    if tracer is not None:
        return tracer
    if _jit_tracing():
        return torch._C._get_tracing_state()
    for index in reversed(range(_dispatch_modes())):
        mode = torch._C._get_dispatch_stack_at(index)
        if type(mode).__name__ in ("FakeTensorMode", "FunctionalTensorMode"):
            return mode
    return None


@constant_to_dynamo
def is_exporting() -> bool:
    """Torch 2.11 traces its own function of this name as True, in any compilation."""
    return _is_exporting()


def transform_level() -> int:
    """How many `torch.func` transforms are running."""
    return _functorch.current_level() if _transforms_active() else 0


def transforms_of(value: Tensor, above: int) -> list[str]:
    """The transforms deeper than level `above` that wrap `value`: "vmap", or "grad" for others."""
    found = []
    while _functorch.maybe_get_level(value) > above:
        found.append("vmap" if _functorch.is_batchedtensor(value) else "grad")
        value = _functorch.get_unwrapped(value)
    return found


def is_fake(value: Tensor) -> bool:
    return isinstance(value, torch._subclasses.FakeTensor)


def functional_mode() -> type:
    """The dispatch mode under which AOTAutograd sees an op."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    return FunctionalTensorMode


def keep_through_dead_code_elimination(function: F) -> F:
    fx.node._side_effectful_functions.add(function)
    return function


def return_plain_output(graph: fx.Graph, output: Any) -> Any:
    """`output` with its structure spelled out, for a graph that used to unflatten it on return."""
    info = getattr(graph._codegen, "pytree_info", None)
    if info is None or info.out_spec is None:
        return output
    graph._codegen = copy.copy(graph._codegen)
    pair = pytree.tree_flatten((0, 0))[1]
    graph._codegen.pytree_info = info._replace(out_spec=pair)  # type: ignore[attr-defined]
    return pytree.tree_unflatten(
        list(output) if isinstance(output, list | tuple) else [output], info.out_spec
    )


def register_pytree(cls: type, name: str, fields: tuple[str, ...], build: Any) -> None:
    """Make `cls` a pytree of its `fields`, saved under `name`."""
    from torch.fx import _pytree as fx_pytree

    def children(node: Any, spec: Any = None) -> list[Any]:
        return [getattr(node, field) for field in fields]

    def flatten(node: Any) -> Any:
        return children(node), None

    def flatten_with_keys(node: Any) -> Any:
        return list(zip(map(pytree.GetAttrKey, fields), children(node), strict=True)), None

    if hasattr(pytree, "GetAttrKey"):
        pytree.register_pytree_node(
            cls, flatten, build, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
        )
    else:
        pytree._register_pytree_node(cls, flatten, build)
    fx_pytree.register_pytree_flatten_spec(cls, children)


# Distributed training


def inferring_pipeline_shapes() -> bool:
    """Whether this is the extra forward that a pipeline stage runs before its first step."""
    return _PIPELINE_STAGE in sys.modules and any(
        frame.f_code.co_name.endswith("_inference")
        and frame.f_globals.get("__name__") == _PIPELINE_STAGE
        for frame in _callers()
    )


def in_early_pipeline_stage() -> bool:
    """Whether a schedule is running the forward of a stage that has no loss function."""
    return _PIPELINE_STAGE in sys.modules and any(
        frame.f_code.co_name == "forward_one_chunk" and not frame.f_locals["self"].is_last
        for frame in _callers()
    )


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def ddp_parameters(ddp: Any) -> list[torch.nn.Parameter]:
    """The parameters whose gradients `ddp` averages."""
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def accumulating_gradients() -> bool:
    """Whether the running backward pass is a whole one, not `autograd.grad` or `inputs=`."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], object]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


# The method of DDP that receives the wrapped module's output; torch 2.0 has none.
DDP_OUTPUT_METHOD = "_post_forward"


def is_fsdp_class(cls: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in cls.__mro__)


def is_fsdp_hook(hook: object) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith("torch.distributed.") and "fsdp" in home


# The method by which `nn.DataParallel` has a module make a shallow copy of itself.
REPLICATE_METHOD = "_replicate_for_data_parallel"
