"""A forward that records one term of each kind, and graphs as text for snapshots."""

import re

import torch

import torchextractx as tx


def all_kinds(self, x):
    tx.add_loss(self, "z", x.square().mean())
    tx.add_metric(self, "top", x.amax(), "max")
    tx.add_output(self, "h", x.cos())
    return x.sin()


def calls(graph_module):
    """One line for each call, without the names and annotations that vary between releases."""
    nodes = list(graph_module.graph.nodes)

    def show(argument):
        return f"%{nodes.index(argument)}" if isinstance(argument, torch.fx.Node) else argument

    lines = []
    for index, node in enumerate(nodes):
        target = node.target if hasattr(node.target, "_schema") else None
        target = target or getattr(node.target, "__name__", node.target)
        args = ", ".join(map(repr, torch.fx.node.map_aggregate(node.args, show)))
        text = "input" if node.op == "placeholder" else f"{target}({args})"
        lines.append(re.sub(r"'(%\d+)'", r"\1", f"%{index} = {text}"))
    return "\n".join(lines)


def static_outputs(graph, _):
    """A backend that writes each run's results over those of the last, as CUDA graphs do."""
    buffers = []

    def replay(*inputs):
        outputs = graph(*inputs)
        buffers.extend(outputs[len(buffers) :])
        return [buffer.copy_(new) for buffer, new in zip(buffers, outputs, strict=True)]

    return replay
