"""`extract`: a module that returns the outputs of chosen modules, and computes no further.

The model is changed only while a call runs. Eager code gives the chosen modules a listener on their
site, which compiled blocks obey too. When Dynamo traces the extractor itself, it gives them a hook
that exists only in the trace.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchextractx._attach.select import Where, select
from torchextractx._attach.site import site_for
from torchextractx._attach.upkeep import Undo, needs_slow_path, take_slow_path
from torchextractx._attach.wrapper import ModelWrapper, wrapper_class
from torchextractx._modes import compiled
from torchextractx._modes.select import mode
from torchextractx._modes.support import internals
from torchextractx._python.models import Model, as_module
from torchextractx._recompute.functions import refusal
from torchextractx._recompute.slots import placeholder
from torchextractx._store.origin import current_origin
from torchextractx._terms.ops import mark
from torchextractx._torch import checkpoints, distributed, frames, outbox, tracers, trees
from torchextractx._torch.modules import HOOKS, has_cleanup_hook, module_at, prepend_hook_traced

# One for each path. None until its module has run.
Features: TypeAlias = list[Tensor | None]


def extract(model: Model, where: Where) -> nn.Module:
    """A module that takes `model`'s arguments and returns features from inside it, by path.

    A feature is the first tensor that the module returns in its first call, and keeps its gradient.
    The forward stops as soon as it has them all. It needs no context, and `model` stays as it was.

    Args:
        model: Any model. It becomes the child `model` of the result, and is not copied.
        where: The modules, chosen as for `tap`.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> features = tx.extract(model, ["0", "1"])(torch.randn(3, 4))
    >>> {path: tuple(feature.shape) for path, feature in features.items()}
    {'0': (3, 8), '1': (3, 8)}
    """
    root = as_module(model, "extract")
    if any(isinstance(m, DataParallel | DistributedDataParallel) for m in root.modules()):
        raise ValueError(
            "extract cannot reach into DataParallel or DistributedDataParallel, which would not "
            "see the features. Extract from the plain model, and wrap the result."
        )
    paths = tuple(path for path, _ in select(root, where, "extract"))
    extractor = wrapper_class(Extractor, root)(root)
    extractor.paths = paths
    return extractor


class Extractor(ModelWrapper):
    paths: tuple[str, ...]

    def forward(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        return _run(self.model, self.paths, (args, kwargs))


def _run(model: nn.Module, paths: tuple[str, ...], given: trees.Arguments) -> dict[str, Tensor]:
    modules = [_module_at(model, path) for path in paths]
    features: Features = [None for _ in paths]
    if frames.is_dynamo_compiling():
        _run_traced(model, modules, features, given)
    else:
        stack = contextlib.ExitStack()
        try:
            _begin(stack, model, modules, features)
            model(*given[0], **given[1])
        except outbox.StopForward:
            pass
        finally:
            _end(stack)
    found = {paths[i]: feature for i, feature in enumerate(features) if feature is not None}
    if missing := [path for path in paths if path not in found]:
        raise RuntimeError(
            f"extract got no feature from {missing}, which never ran. A parent may use a module's "
            "weights without calling it. Choose the parent instead."
        )
    return found


# If the model breaks the graph, this runs eagerly as a whole, and the model is compiled in pieces.
frames.inline_only(_run, callees=False)


@frames.inline_only
def _module_at(model: nn.Module, path: str) -> nn.Module:
    """Looked up in each call, since another library may have swapped the module."""
    if (module := module_at(model, path)) is None:
        raise ValueError(f"extract: the model no longer has a module {path!r}.")
    return module


def _copy_of(module: nn.Module, output: object) -> Tensor:
    """A later layer may change the output in place."""
    tensor = trees.first_tensor(output, module, "extract")
    if frames.is_dynamo_compiling() and not tracers.is_exporting():
        return mark("output", tensor, "feature", None)
    return tensor.clone()


# Under Dynamo


def _run_traced(
    model: nn.Module, modules: list[nn.Module], features: Features, given: trees.Arguments
) -> None:
    dynamo = internals()
    home = compiled.new_collector(model)  # marks the subgraph that the features must reach

    def keep(module: nn.Module, inputs: object, output: object) -> None:
        index = [other is module for other in modules].index(True)
        if features[index] is None:
            feature = _copy_of(module, output)
            compiled.change_at_once(home, "extract", features.__setitem__, index, feature)
        if all([feature is not None for feature in features]) and not tracers.is_exporting():
            if not dynamo.in_subgraph(home):
                raise outbox.StopForward
            # No exception can leave a checkpoint. The rest then records nothing, and is dead code.
            dynamo.set_past_stop(True)

    was_past_stop = dynamo.is_past_stop()
    for module in modules:
        dynamo.with_side_effects(prepend_hook_traced, module, keep)
    try:  # noqa: SIM105 (Dynamo cannot trace `suppress` here)
        model(*given[0], **given[1])
    except outbox.StopForward:
        pass
    dynamo.set_past_stop(was_past_stop)
    dynamo.undo_writes(modules, HOOKS)


# In eager code


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: list[_Call] = []


_calls = _Calls()


class _Call:
    def __init__(
        self, everything: list[nn.Module], modules: list[nn.Module], features: Features
    ) -> None:
        self.indices = {id(module): index for index, module in enumerate(modules)}
        self.features, self.sharded = features, distributed.any_sharded({*map(type, everything)})
        # FSDP must end each call that it began, and torch runs no cleanup hook for our exception.
        self.must_finish = self.sharded or any(map(has_cleanup_hook, everything))
        self.origin = current_origin()

    def keep(self, module: nn.Module, feature: Tensor) -> None:
        index = self.indices.get(id(module))
        if index is None or self.features[index] is not None:
            return
        if self.sharded and feature.requires_grad:
            raise RuntimeError(
                "extract cannot differentiate features of an FSDP model, which would not see "
                "them. Run it under torch.no_grad(), or use tap(..., outputs=...)."
            )
        functions, call = self.origin.functions_inside(), f"extract from {type(module).__name__}"
        if functions and functions[-1].graph_of(feature) != "whole":
            feature = placeholder(call, feature, refusal(call))
        self.features[index] = feature

    def may_stop(self) -> bool:
        # An export trips over a module call that never ends, and leaves the tail as dead code.
        # An old checkpoint must have saved all that it will recompute.
        complete = all(feature is not None for feature in self.features)
        return complete and not (
            self.must_finish or tracers.is_exporting() or checkpoints.in_invisible_checkpoint()
        )


def _listen(module: nn.Module, output: object) -> None:
    mode().after_graph("extract", _keep, module, _copy_of(module, output))


def _keep(module: nn.Module, feature: Tensor) -> None:
    for call in _calls.running:
        call.keep(module, feature)
    if _calls.running and _calls.running[-1].may_stop():
        raise outbox.StopForward


@frames.inline_only
def _begin(
    stack: contextlib.ExitStack[Any], model: nn.Module, modules: list[nn.Module], features: Features
) -> None:
    everything = list(model.modules())
    for module in modules:
        stack.enter_context(_shared_change(module, _start_listening))
    for module in [module for module in everything if needs_slow_path(module)]:
        stack.enter_context(_shared_change(module, take_slow_path))
    _calls.running.append(_Call(everything, modules, features))
    stack.callback(_calls.running.pop)


@frames.inline_only
def _end(stack: contextlib.ExitStack[bool | None]) -> None:
    stack.close()


def _start_listening(module: nn.Module) -> Undo:
    site = site_for(module)
    before, site.listener = site.listener, _listen  # a recomputation may have put it there
    site.update()
    uncover = site.covered()

    def stop() -> None:
        uncover()
        site.listener = before
        site.update()

    return stop


_lock = threading.Lock()
_changes: dict[object, tuple[int, Undo]] = {}  # with the number of calls that need each


@contextlib.contextmanager
def _shared_change(module: nn.Module, change: Callable[[nn.Module], Undo]) -> Iterator[None]:
    """Threads may extract from one model at once. The first makes a change, the last undoes it."""
    key = (id(module), change)
    with _lock:
        users, undo = _changes.get(key) or (0, change(module))
        _changes[key] = (users + 1, undo)
    try:
        yield
    finally:
        with _lock:
            users, undo = _changes.pop(key)
            if users > 1:
                _changes[key] = (users - 1, undo)
            else:
                undo()
