"""Whether a hook inside a compiled graph sees the whole gradient of a tensor.

Usually it does: the gradient of a graph's output enters the compiled backward at that output. But
AOTAutograd does not let a graph return a view of its input, or two views of one tensor. It makes
such views again outside the graph, from their base, and later uses of them pass no hook inside.

So when a graph is complete, each observed view is checked against the graph's outputs. The autograd
history of Dynamo's fake tensors shows which outputs were computed from it. This file can go if
AOTAutograd ever keeps the hooks of the views that it makes again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import BaseListVariable, ConstantVariable, TensorVariable

from torchextractx._torch.autograd import nodes_behind
from torchextractx._torch.gradient_hooks import base_of


class Observed(NamedTuple):
    """A view or an input of the graph, as it was when it was observed."""

    example: Tensor
    node: Any
    version: int
    is_input: bool
    # The posted list `[route, tensor]`; see `_modes/observing.py`.
    way: BaseListVariable


def example_of(variable: TensorVariable) -> Tensor:
    return variable.as_proxy().node.meta["example_value"]


def observed(variable: TensorVariable, way: BaseListVariable, is_input: bool) -> Observed:
    example = example_of(variable)
    return Observed(example, example.grad_fn, example._version, is_input, way)


def is_unchanged_input(example: Tensor, tracer: SubgraphTracer) -> bool:
    """An input that the graph has changed in place is one of the graph's own results."""
    inputs = zip(_inputs_of(tracer.graph), tracer._input_versions_at_beginning, strict=False)
    return any(example is given and example._version == version for given, version in inputs)


def has_hidden_base(variable: TensorVariable) -> bool:
    """Whether this is a view of a tensor that its own operation made, as a `Linear` returns. All
    uses of that base then come through the view."""
    node, base = variable.as_proxy().node, example_of(variable)._base
    # A `getitem` takes the view from among the results of an operation or a subgraph.
    has_operands = all(
        isinstance(n.meta.get("example_value"), Tensor) for n in node.all_input_nodes
    )
    if base is None or node.op == "placeholder" or not has_operands:
        return False
    return all(base_of(operand) is not base for operand in _examples(node.all_input_nodes))


def correct_routes(views: Sequence[Observed], graph: fx.Graph, variables: Iterable[Any]) -> None:
    """Change the route of each gradient that its hook would miss, given the graph's outputs."""
    inputs = _inputs_of(graph)
    outputs = {
        id(example_of(variable)): (example_of(variable), variable)
        for variable in variables
        if isinstance(variable, TensorVariable) and example_of(variable).requires_grad
    }
    for view in views:
        changed = view.example._version != view.version
        if view.is_input:
            if changed:  # its hook is set after the graph has run, which is too late
                view.way.items[0] = ConstantVariable.create("lost")
            continue
        base = base_of(view.example)
        aliases = [example for example, _ in outputs.values() if base_of(example) is base]
        made_again = len(aliases) > 1 or any(base_of(given) is base for given in inputs)
        if changed or not made_again or view.node not in nodes_behind(aliases):
            continue
        others = [example for example, _ in outputs.values() if example is not view.example]
        if view.node in nodes_behind(others):
            view.way.items[0] = ConstantVariable.create("lost")
        else:  # all its uses lie outside the graph
            view.way.items[:] = ConstantVariable.create("returned"), outputs[id(view.example)][1]


def _inputs_of(graph: fx.Graph) -> list[Tensor]:
    return _examples(graph.find_nodes(op="placeholder"))


def _examples(nodes: Iterable[fx.Node]) -> list[Tensor]:
    found = [node.meta.get("example_value") for node in nodes]
    return [example for example in found if isinstance(example, Tensor)]
