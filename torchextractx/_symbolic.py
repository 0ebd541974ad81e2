"""Under `torch.fx.symbolic_trace`, each call on a context becomes a node that makes it later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from ._ops import mark
from ._paths import module_paths
from ._shared import MISSING
from ._terms import as_tensor, check_call, check_labels
from ._torch_internals import fx_tracer, is_make_fx


class _Self(str):
    """A node argument that the generated code spells `self`: the running graph module."""

    def __repr__(self) -> str:
        return "self"


SELF = _Self("self")


def symbolic_tracer() -> fx.Tracer | None:
    tracer = fx_tracer()
    return None if tracer is None or is_make_fx(tracer) else tracer


def context_for(module: nn.Module | None) -> SymbolicContext | None:
    tracer = symbolic_tracer()
    if tracer is None:
        return None
    if "torchextractx_paths" not in vars(tracer):
        vars(tracer).update(torchextractx_paths=module_paths(tracer.root), torchextractx_shared={})
    paths = vars(tracer)["torchextractx_paths"].get(id(module), [""])
    return SymbolicContext(tracer, paths[0])


def refuse_context() -> None:
    if symbolic_tracer() is not None:
        raise fx.proxy.TraceError(
            "An ExtraContext cannot be opened in code under symbolic_trace. "
            "Trace torchextractx.with_extras(model), or open the context around the traced module."
        )


class SymbolicContext:
    """Counts as active, since the traced module may run under a context."""

    active = True

    def __init__(self, tracer: fx.Tracer, path: str) -> None:
        self.tracer = tracer
        self.path = path
        self.shared: dict[Any, Any] = vars(tracer)["torchextractx_shared"]  # put in this trace

    def emit(self, method: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        from ._graph_calls import context_call

        node_args = (SELF, self.path, method, *args)
        return self.tracer.create_proxy("call_function", context_call, node_args, kwargs)

    def add(self, kind: str, name: str, value: Any, op: str | None, weight: Any) -> None:
        if isinstance(value, fx.Proxy) or isinstance(weight, fx.Proxy):
            check_labels(kind, name, op)
        else:
            check_call(kind, name, value, op, weight)
        # A proxy may stand for a number, such as a size, and the ops take tensors.
        if kind == "metric" or not isinstance(value, fx.Proxy):
            value = self._tensor(value)
        if weight is None:
            self.emit(f"add_{kind}", name, mark(kind, value, name, op), op)
        else:
            weight = self._tensor(weight)
            self.emit("add_metric", name, mark(kind, value, name, op, weight), op, weight=weight)

    def _tensor(self, value: Any) -> fx.Proxy:
        from ._graph_calls import to_tensor

        return to_tensor(value if isinstance(value, fx.Proxy | int | float) else as_tensor(value))

    def add_loss(self, prefix: str, loss: Any, op: str | None = None) -> None:
        self.add("loss", prefix, loss, op, None)

    def add_metric(
        self, prefix: str, metric: Any, op: str | None = None, *, weight: Any = None
    ) -> None:
        self.add("metric", prefix, metric, op, weight)

    def add_output(self, prefix: str, output: Any, op: str | None = None) -> None:
        self.add("output", prefix, output, op, None)

    def add_hook(self, prefix: str, hook: Callable[..., Any]) -> None:
        raise fx.proxy.TraceError(
            f"add_hook({prefix!r}) cannot be traced: an FX graph cannot hold a callable. "
            "Make the module a leaf of the tracer, or add the hook in the training step."
        )

    def log(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.emit("log", *args, **kwargs)

    def put(self, key: Any, value: Any) -> None:
        self.shared[key] = value
        self.emit("put", key, value)

    def get(self, key: Any, default: Any = None) -> Any:
        return self.shared[key] if key in self.shared else self.emit("get", key, default)

    def pop(self, key: Any, default: Any = MISSING) -> Any:
        popped = self.emit("pop", key, *([] if default is MISSING else [default]))
        return self.shared.pop(key, popped)

    def has(self, key: Any) -> Any:
        return key in self.shared or self.emit("has", key)

    def __getitem__(self, key: Any) -> Any:
        return self.shared[key] if key in self.shared else self.emit("__getitem__", key)

    __setitem__ = put
    __contains__ = has

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise fx.proxy.TraceError(
            f"`{name}` cannot be used under symbolic_trace. Read the context in the training "
            "step, or trace torchextractx.with_extras(model)."
        )
