import copy

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.models import WIDTH, batch

pytestmark = pytest.mark.needs_torch(2, 11)


def test_inductor_agrees_also_in_its_dropout():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.LayerNorm(WIDTH))
    other, x = torch.compile(copy.deepcopy(model), fullgraph=True), batch(16)
    report = tx.compare(model, other, lambda m: m(x))
    assert (report.first, report.unmatched) == (None, [])


def test_a_fault_of_the_compiler_is_found_however_often_one_compares():
    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sigmoid
        graph.recompile()
        return graph

    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), batch()
    other = torch.compile(model, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            assert tx.compare(model, other, lambda m: m(x)).first.key == "1/output"
