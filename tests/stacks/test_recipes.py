"""The functions of docs/recipes.md, run as the page has them."""

import ast

import torch
from torch.nn import functional as F

import torchextractx as tx
from tests.helpers.project import ROOT, python_in
from tests.models import Script, close


def from_the_page(name):
    tree, namespace = ast.parse(python_in(ROOT / "docs/recipes.md")), {"torch": torch, "F": F}
    tree.body = [node for node in tree.body if getattr(node, "name", None) == name]
    exec(compile(tree, "recipes.md", "exec"), namespace)
    return namespace[name]


def test_attention_maps_are_those_before_dropout_and_draw_no_random_numbers():
    model = Script(lambda self, x: F.dropout(F.scaled_dot_product_attention(x, x, x, None, 0.5)))
    x, outputs = torch.randn(1, 2, 5, 4), {"map": from_the_page("attention_map")}
    torch.manual_seed(0)
    expected = model(x)
    torch.manual_seed(0)
    tx.tap(model, "", calls=F.scaled_dot_product_attention, outputs=outputs, with_kwargs=True)
    with tx.ExtraContext(model) as ctx:
        close(model(x), expected)
        close(ctx.get_outputs()["map"][0], (x @ x.mT / 2).softmax(-1))
