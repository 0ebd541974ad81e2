"""Finding taps again, and what a notebook does to them."""

import copy
import re
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.threads import run_threads
from tests.models import WIDTH, Script, Stack, batch, close
from torchextractx._attach import upkeep
from torchextractx._attach.site import Site


def mean(module, args, output):
    return output.mean()


def keys(model):
    with tx.ExtraContext(model) as ctx:
        model(batch())
        return set(ctx.get_outputs(by_module=True))


def test_each_handle_says_what_it_does_and_where():
    model = Stack()
    tx.tap(model, "*.mix", losses={"l1": mean}, gradients="g")
    tx.tap(model, "layers.0", calls="tanh", outputs="t")
    tx.monitor(model, "layers.1", inputs=True)
    tx.inject_losses(model, {"l1": 0.5})
    assert sorted(map(repr, tx.taps(model))) == [
        "<inject_losses with the weights {'l1': 0.5} on ''>",
        "<monitor of input and output on 'layers.1'>",
        "<tap with loss 'l1', gradient 'g' on 'layers.0.mix', 'layers.1.mix'>",
        "<tap with output 't' on the calls of 'tanh' in 'layers.0'>",
    ]


def test_removing_them_all_from_a_copy_leaves_it_clean_and_the_original_alone():
    original = Stack()
    attributes = [set(vars(module)) for module in original.modules()]
    tx.tap(original, ["*.mix", "*.critic"], outputs="y")
    tx.monitor(original)
    tx.inject_losses(original.layers[0])
    model = copy.deepcopy(original)
    for handle in tx.taps(model):
        handle.remove()
    assert tx.taps(model) == [] and len(tx.taps(original)) == 3
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_part_of_a_model_lists_and_removes_only_its_own():
    model = nn.Sequential(nn.Sequential(nn.Tanh()), nn.Sequential(nn.Tanh()))
    tx.tap(model, nn.Tanh, outputs="y")
    (handle,) = tx.taps(model[0])
    assert repr(handle) == "<tap with output 'y' on '0'>"
    handle.remove()
    assert keys(model) == {"1.0/y"}


@pytest.mark.parametrize(
    "argument",
    [
        "losses={'l1': lambda m, args, y: y.sum()}",
        "lambda m, args, y: tx.add_loss(m, 'l1', y.sum())",
        "lambda m, args, y: tx.add_loss(m, 'l1', sum(row.sum() for row in y))",
        "lambda m, args, y, name='l1': tx.add_loss(m, name, y.sum())",
        "(lambda w: lambda m, args, y: tx.add_loss(m, 'l1', y @ w))(torch.ones(3))",
        "partial(lambda name, m, args, y: tx.add_loss(m, name, y.sum()), 'l1')",
    ],
)
def test_a_cell_that_runs_twice_is_refused(argument):
    namespace = {"tx": tx, "torch": torch, "partial": partial, "model": nn.Sequential(nn.Tanh())}
    cell = f"tx.tap(model, '0', {argument})"
    exec(compile(cell, "<cell 1>", "exec"), namespace)
    with pytest.raises(ValueError, match=r"count twice.*tx\.taps\(model\)"):
        exec(compile("\n" + cell, "<cell 2>", "exec"), namespace)


def test_another_name_or_another_module_is_no_repeat():
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    tx.tap(model, "0", losses={"aux": mean})
    tx.tap(model, "1", losses={"aux": mean})
    tx.tap(model, "0", losses={"other": mean})
    assert len(tx.taps(model)) == 3


@pytest.mark.parametrize("holder", [str, int, lambda n: SimpleNamespace(number=n)])
def test_one_hook_with_other_names_is_no_repeat(holder):
    def hook_for(label):
        return lambda module, args, y: tx.add_loss(module, f"l{label}", y.sum())

    model = nn.Tanh()
    for number in (1, 2):
        tx.tap(model, "", hook_for(holder(number)))
    with tx.ExtraContext(model) as ctx:
        model(torch.ones(2))
        assert len(ctx.get_losses()) == 2


def test_modules_are_chosen_by_a_whole_match_or_by_themselves():
    model = Stack(11)
    tx.tap(model, [re.compile(r"layers\.1\d?"), model.layers[2].mix], outputs="y")
    with torch.no_grad():
        assert keys(model.eval()) == {"layers.1/y", "layers.10/y", "layers.2.mix/y"}


def test_a_module_that_cannot_be_tapped_is_named():
    model = Stack()
    with pytest.raises(ValueError, match="Tanh that is not in the model"):
        tx.tap(model, nn.Tanh(), outputs="y")
    with pytest.raises(ValueError, match="ModuleList that is a container"):
        tx.tap(model, model.layers, outputs="y")


def test_an_op_for_each_name():
    model, xs = nn.Sequential(nn.Identity()), [batch(2), batch(3)]
    ops = {"aux": "mean", "peak": "max", "y": "cat"}
    terms = {"losses": {"aux": mean}, "metrics": {"peak": mean, "usual": mean}, "outputs": "y"}
    means = torch.stack([x.mean() for x in xs])
    with tx.tap(model, "0", op=ops, **terms), tx.ExtraContext(model) as ctx:
        for x in xs:
            model(x)
        close(ctx.get_losses(), {"aux": means.mean()})
        close(ctx.get_metrics(), {"peak": means.max(), "usual": means.mean()})
        close(ctx.get_outputs(), {"y": torch.cat(xs)})


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ({"peek": "max"}, "'peek', and the terms of this tap are 'peak'"),
        ({"peak": "cat"}, "one of"),
    ],
)
def test_a_wrong_op_is_an_error(op, message):
    with pytest.raises(ValueError, match=message):
        tx.tap(nn.Identity(), "", metrics={"peak": mean}, op=op)


def train(model, steps, call):
    for step in range(steps):
        with tx.ExtraContext(model) as ctx:
            (call(step, batch()).sum() + ctx.total_loss()).backward()


@pytest.fixture
def patience(monkeypatch):
    monkeypatch.setattr(upkeep, "PATIENCE", 10)


def test_a_loss_that_stops_running_is_reported_once(patience):
    model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, 1)))
    tx.tap(model, "0", losses={"aux": mean})
    with pytest.warns(UserWarning, match="'aux' on '0' has not run in 10 training steps") as caught:
        train(model, 30, lambda step, x: model[0][0](x) if step else model(x))
    assert len(caught) == 1


def test_experts_and_layers_that_rest_are_not_reported(patience):
    experts = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(2))
    model = Script(None, experts=experts, dropped=nn.Linear(WIDTH, 1))
    tx.tap(model, nn.Linear, losses={"aux": mean})
    with warnings.catch_warnings(record=True) as caught:
        train(model, 40, lambda step, x: (experts[step > 1] if step % 8 else model.dropped)(x))
        train(model.eval(), 30, lambda step, x: experts[0](x))
    assert caught == []


def test_threads_tap_their_own_models():
    def work():
        model = nn.Sequential(*[nn.Sequential(nn.Tanh()) for _ in range(5)])
        for _ in range(40):
            with tx.tap(model, nn.Tanh, outputs="y"):
                assert len(keys(model)) == 5
        assert tx.taps(model) == []

    run_threads(work, work, work)


def test_an_interrupted_removal_can_be_repeated(monkeypatch):
    def interrupt(site):
        raise KeyboardInterrupt

    model = Stack()
    attributes = [set(vars(module)) for module in model.modules()]
    handle = tx.tap(model, nn.Linear, outputs="y")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Site, "update", interrupt)
        handle.remove()
    handle.remove()
    assert [set(vars(module)) for module in model.modules()] == attributes
