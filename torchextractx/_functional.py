"""`with_extras`: a model whose recorded terms are ordinary outputs."""

from __future__ import annotations

import functools
from typing import Any

from torch import fx, nn

from . import _symbolic
from ._extras import Extras
from ._paths import wrapped_module
from ._signature import like_forward_of
from ._torch_internals import is_dynamo_compiling
from .context import ExtraContext, get_context
from .fx import _lift


class InnerContext(ExtraContext):
    """Collects for one forward, also while another context is open on the model.

    Shared objects and the logger stay those of the outer context.
    """

    _inner = True

    def __init__(self, root: nn.Module, outer: Any) -> None:
        super().__init__(root, outer.logger)
        if outer.active:
            self._collector.shared = outer._shared("")


class WithExtras(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Extras]:
        tracer = None if is_dynamo_compiling() else _symbolic.symbolic_tracer()
        if tracer is not None:
            return self._run_symbolically(tracer, args, kwargs)
        with InnerContext(self.model, get_context(self.model)) as context:
            output = self.model(*args, **kwargs)
            extras = Extras(context.get_losses(), context.get_metrics(), context.get_outputs())
        return output, extras

    def _run_symbolically(self, tracer: fx.Tracer, args: Any, kwargs: Any) -> tuple[Any, Extras]:
        earlier = set(tracer.graph.nodes)
        output = self.model(*args, **kwargs)
        nodes = [node for node in tracer.graph.nodes if node not in earlier]
        fields = fx.node.map_arg(_lift(tracer.graph, nodes), tracer.proxy)
        return output, tracer.create_proxy("call_function", Extras, tuple(fields), {})  # type: ignore[arg-type,return-value]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return with_extras, (self.model,), self.__dict__


def with_extras(model: nn.Module) -> nn.Module:
    """A module that takes `model`'s arguments and returns `(output, Extras)`.

    >>> output, extras = with_extras(model)(x)
    >>> loss = criterion(output, y) + extras.losses["z"]

    It needs no open context, and so goes through `torch.export`, FX and `torch.func`. `model` is
    its child `model`, not a copy.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"with_extras needs an nn.Module, not {type(model).__name__}.")
    inner = model
    while (child := wrapped_module(inner)) is not None:
        inner = child
    return _class_for(type(inner))(model)


with_extras.__module__ = "torchextractx"  # pickles hold this name


@functools.lru_cache(maxsize=256)
def _class_for(model_class: type[nn.Module]) -> type[WithExtras]:
    members = {"forward": like_forward_of(model_class, WithExtras.forward), "__module__": __name__}
    return type("WithExtras", (WithExtras,), members)
