import importlib
import subprocess
import sys

import pytest
from torch import nn, tensor

import torchextractx as tx
from tests.models import Stack, batch, plain

WRITES = {
    "add_loss": ("z", tensor(1.0)),
    "add_metric": ("m", 1),
    "add_output": ("o", tensor(1.0)),
    "add_hook": ("h", print),
    "put": ("k", 1),
    "log": ("text",),
}


def test_reads_are_empty():
    module = nn.Identity()
    null = tx.get_context(module)
    assert isinstance(null, tx.NullContext) and not null.active
    assert null.get_losses() == null.get_metrics(sync=True) == null.get_outputs() == {}
    assert null.losses == null.hooks == {}
    assert (null.get("k", 1), null.pop("k"), null.has("k"), "k" in null) == (1, None, False, False)
    assert (null.total_loss({"z": 1}), null.get_module_prefixes(module)) == (0, [])
    with pytest.raises(KeyError):
        null["k"]


def test_it_has_every_public_name_of_the_real_context():
    public = {name for name in dir(tx.ExtraContext(nn.Identity())) if not name.startswith("_")}
    assert public <= set(dir(tx.NullContext()))


@pytest.mark.parametrize("method", WRITES)
def test_the_policy(method):
    def write(module):
        getattr(tx.get_context(module), method)(*WRITES[method])

    first, second = nn.Identity(), nn.Identity()
    with pytest.warns(UserWarning, match=f"No active ExtraContext. {method}") as caught:
        for module in (first, first, second):
            write(module)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert tx.configure_null_context_behavior("raise") == "warn"
    with pytest.raises(RuntimeError, match="No active ExtraContext"):
        write(first)
    write(nn.Identity().eval())
    tx.configure_null_context_behavior("silent")
    write(nn.Identity())
    with pytest.raises(ValueError, match="'loud'"):
        tx.configure_null_context_behavior("loud")
    assert tx.get_null_context_behavior() == "silent"


def test_without_a_module_it_warns_once():
    null = tx.NullContext()
    with pytest.warns(UserWarning) as caught:
        null["k"] = 1
        null["k"] = 2
    assert len(caught) == 1


def test_keras_style():
    sys.modules.pop("torchextractx.keras_style", None)
    module = importlib.import_module("torchextractx.keras_style")
    tx.enable_keras_style_api()
    model = Stack()
    assert tx.is_keras_style_api_enabled() and not hasattr(model, "log")
    with tx.ExtraContext(model) as ctx:
        model.layers[1].add_loss(prefix="z", loss=tensor(2.0), op="max")
        model.add_hook("h", print)
        assert (plain(ctx.get_losses(by_module=True)), ctx.hooks) == (
            {"layers.1/z": 2},
            {"h": [print]},
        )
    with pytest.warns(UserWarning, match="No active ExtraContext") as caught:
        model.add_output("o", batch())
    assert caught[0].filename == __file__
    tx.disable_keras_style_api()
    assert not hasattr(nn.Module, "add_loss")
    importlib.reload(module)
    assert tx.is_keras_style_api_enabled()


def test_keras_style_changes_nothing_on_a_clash(monkeypatch):
    monkeypatch.setattr(nn.Module, "add_output", print, raising=False)
    with pytest.raises(RuntimeError, match="already defines: add_output"):
        tx.enable_keras_style_api()
    tx.disable_keras_style_api()
    assert nn.Module.add_output is print and not hasattr(nn.Module, "add_loss")


def test_eager_use_imports_neither_dynamo_nor_a_trainer():
    program = """
import sys, torch, torchextractx as tx
model = torch.nn.Identity()
with tx.ExtraContext(model) as ctx:
    tx.add_loss(model, "z", torch.ones((), requires_grad=True))
    ctx.total_loss().backward()
for name in tx.__all__:
    getattr(tx, name)
print([name for name in ("torch._dynamo", "lightning", "transformers") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
