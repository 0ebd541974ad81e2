import copy
import gc
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.attach import Block, check_tapped_step, energy, foreign_model
from tests.models import batch, calls_made, close, gradients, with_twin


@pytest.mark.parametrize(
    "where", ["*.inner", nn.Linear, lambda m: hasattr(m, "bias"), ["0.*", nn.Linear, "1.inner"]]
)
def test_selectors(where):
    model, twin = with_twin(foreign_model())
    tx.tap(model, where, losses={"e": energy})
    check_tapped_step(model, twin, model)


@pytest.mark.parametrize("backward_inside", [True, False])
def test_under_a_checkpoint(backward_inside):
    model, twin = with_twin(foreign_model())
    tx.tap(model, "*.inner", losses={"e": energy})

    def call(x):
        return checkpoint(model, x, use_reentrant=False)

    check_tapped_step(model, twin, call, backward_inside=backward_inside)


def test_metrics_outputs_and_a_module_with_two_names():
    block, x = Block(), batch()
    model = nn.ModuleDict({"first": block, "second": block})
    tx.tap(model, "second", metrics={"e": energy}, outputs={"x": lambda m, args, y: args[0]})
    with tx.ExtraContext(model) as ctx:
        y = model["first"](x, gain=2.0)
        close(ctx.get_metrics(), {"e": y.square().mean()})
        close(ctx.get_outputs(), {"x": x[None]})


def test_the_functions_do_not_run_without_a_context():
    model = foreign_model()
    tx.tap(model, Block, losses={"e": pytest.fail})
    assert model.eval()(batch()).shape == (4, 6)
    with pytest.warns(UserWarning, match="No active ExtraContext. The tap's loss 'e'") as caught:
        model.train()(model(batch()))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_removal_leaves_the_model_as_it_was(order):
    model = foreign_model()
    model[1].forward = own = model[1].forward
    before = [dict(vars(module)) for module in model.modules()]
    handles = [tx.tap(model, "*", metrics={name: energy}) for name in "ab"]
    assert list(inspect.signature(model[0].forward).parameters) == ["x", "gain"]
    handles[order[0]].remove()
    with handles[order[1]], tx.ExtraContext(model) as ctx:
        model(batch())
        assert list(ctx.get_metrics()) == ["ab"[order[1]]]
    handles[0].remove()
    assert [vars(module) for module in model.modules()] == before
    assert model[1].forward is own


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_its_own_weights_and_keeps_the_tap(duplicate):
    model, twin = with_twin(foreign_model())
    with tx.tap(model, "*.inner", losses={"e": energy}):
        copied = duplicate(model)
    check_tapped_step(copied, twin, copied)
    assert gradients(model) == [None] * 4


def test_a_fused_transformer_layer_does_not_skip_the_tap():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval()
    with tx.tap(layer, "linear2", metrics={"e": energy}), tx.ExtraContext(layer) as ctx:
        with torch.no_grad():
            layer(batch()[None])
        assert list(ctx.get_metrics()) == ["e"]
    assert layer.activation_relu_or_gelu == 1


@pytest.mark.parametrize(
    ("where", "options", "error", "message"),
    [
        (["0", "1.iner"], {"losses": {"e": energy}}, ValueError, "closest paths are '1.inner'"),
        ("inner", {"losses": {"e": energy}}, ValueError, "no module that matches 'inner'"),
        ("list", {"losses": {"e": energy}}, ValueError, "container"),
        (nn.Conv2d, {"losses": {"e": energy}}, ValueError, "Conv2d"),
        (3, {"losses": {"e": energy}}, TypeError, "a module or a predicate"),
        ("0", {}, ValueError, "nothing to record"),
        ("0", {"losses": energy}, TypeError, "mapping"),
        ("0", {"metrics": {"e": 1}}, TypeError, "'e'"),
    ],
)
def test_a_bad_tap_changes_nothing(where, options, error, message):
    model = foreign_model()
    model.list = nn.ModuleList()
    with pytest.raises(error, match=message):
        tx.tap(model, where, **options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_function_that_returns_no_tensor_is_named():
    model = foreign_model()
    tx.tap(model, "1", outputs={"h": lambda m, args, y: (y,)})
    with pytest.raises(TypeError, match=r"'h'.*not tuple.*'1'"), tx.ExtraContext(model):
        model(batch())


@pytest.mark.cpu_only("the accelerator is made for the CPU")
def test_a_tapped_root_under_accelerates_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    model, x = Block(), batch()
    handle = tx.tap(model, "", metrics={"e": energy})
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        with tx.ExtraContext(accelerator.prepare(model)) as ctx:
            y = model(x)
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x)
            handle.remove()
            model(x)
            close(ctx.get_metrics("sum")["e"], 2 * y.square().mean(), rtol=0.02)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.cpu_only("Fabric is made for the CPU")
def test_a_pattern_leaves_out_fabrics_segments():
    fabric = pytest.importorskip("lightning.fabric")
    model, twin = with_twin(foreign_model())
    wrapped = fabric.Fabric(accelerator="cpu").setup_module(model)
    tx.tap(wrapped, "?.inner", losses={"e": energy})
    check_tapped_step(model, twin, wrapped)


@pytest.mark.parametrize("how", ["class", "paths", "modules", "monitor", "loss", "calls", "nested"])
def test_work_is_linear_in_the_tapped_modules(how):
    def use(model):
        lists = {"paths": list(map(str, range(len(model)))), "modules": list(model)}
        options = {"loss": {"losses": {"e": energy}}, "calls": {"calls": "tanh", "outputs": "h"}}
        if how == "monitor":
            tx.monitor(model)
        else:
            tx.tap(model, lists.get(how, nn.Tanh), **options.get(how, {"outputs": "h"}))
        with tx.ExtraContext(model) as ctx:
            model(batch())
            ctx.get_losses()
        for handle in tx.taps(model):
            handle.remove()

    def work_for(count):
        layers = [nn.Sequential(nn.Tanh()) if how == "nested" else nn.Tanh() for _ in range(count)]
        gc.collect()  # the taps of earlier tests
        return calls_made(lambda: use(nn.Sequential(*layers)))

    work_for(1)  # imports
    assert work_for(400) < 4.4 * work_for(100)


@pytest.mark.parametrize("where", [lambda m, i: str(i), lambda m, i: f"{i}.*", lambda m, i: m[i]])
def test_a_call_for_each_block_takes_linear_time(where):
    def work_for(blocks):
        model = nn.Sequential(*[nn.Sequential(nn.Tanh(), nn.Tanh()) for _ in range(blocks)])
        return calls_made(lambda: [tx.monitor(model, where(model, i)) for i in range(blocks)])

    assert work_for(200) < 20 * work_for(20)


def test_a_taps_loss_without_a_context_follows_the_policy():
    model = nn.Tanh()
    tx.configure_null_context_behavior("raise")
    tx.tap(model, "", losses={"e": lambda module, args, y: y.sum()})
    with pytest.raises(RuntimeError, match="The tap's loss 'e' was ignored"):
        model(torch.ones(2))
