"""The arguments of `tap`, against plain hooks."""

import sys
import weakref

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.attach import (
    Block,
    check_against_hooks,
    check_everything,
    checkpointed_model,
    energy,
    foreign_model,
    hooked,
    inner_paths,
    state_of,
    tap_everything,
    tapped_and_hooked,
)
from tests.models import Script, batch, close, collect_garbage, gradients, plain

VISIBLE = pytest.mark.needs_torch(2, 8, reason="older checkpoints hide their first pass")
each_checkpoint = pytest.mark.parametrize(
    "reentrant", [None, True, pytest.param(False, marks=VISIBLE)]
)


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_all_arguments_at_once(reentrant):
    model, twin = checkpointed_model(reentrant)
    with tap_everything(model):
        check_everything(model, twin, model)
        x = batch(requires_grad=True)
        close(model.eval()(x), twin(x))


def test_hooks_chain_in_order_and_come_before_plain_ones():
    model, x = nn.Identity(), batch()
    model.register_forward_hook(lambda module, args, output: -output)
    tx.tap(model, "", outputs="first")
    tx.tap(model, "", lambda module, args, output: output + 1, outputs="second")
    tx.tap(model, "", lambda module, args, output: None)
    tx.tap(model, "", lambda module, args, output: output * 2)
    with tx.ExtraContext(model) as ctx:
        close(model(x), -2 * (x + 1))
        close(ctx.get_outputs(), {"first": x[None], "second": x[None] + 1})


def test_every_function_gets_the_keywords():
    def before(module, args, kwargs):
        return args, {"gain": kwargs["gain"] + 1}

    def hook(module, args, kwargs, output):
        tx.add_loss(module, "top", output.max(), op="max")
        tx.add_metric(module, "mean", kwargs["gain"], weight=len(output))

    model, x = Block(), batch()
    gain = {"gain": lambda module, args, kwargs, output: kwargs["gain"]}
    tx.tap(model, "", hook, before=before, with_kwargs=True, metrics=gain)
    with tx.ExtraContext(model) as ctx:
        ys = [model(x[:1], gain=1.0), model(x[1:], gain=5.0)]
        close(ctx.total_loss(), torch.cat(ys).max())
        assert plain(ctx.get_metrics()) == {"gain": 4.0, "mean": 5.0}
    close(ys[1], model(x[1:], gain=6.0))


def test_before_with_keywords_must_return_a_pair():
    model = Block()
    tx.tap(model, "", before=lambda module, args, kwargs: args[0], with_kwargs=True)
    with tx.ExtraContext(model), pytest.raises(TypeError, match=r"pair \(args, kwargs\)"):
        model(batch())


def test_none_records_nothing():
    model = foreign_model()
    some = {"e": lambda module, args, output: output.sum() if module is model[1] else None}
    tx.tap(model, Block, losses=some, metrics=some, outputs=some)
    with tx.ExtraContext(model) as ctx:
        model(batch())
        reads = ctx.get_losses, ctx.get_metrics, ctx.get_outputs
        assert [list(read(by_module=True)) for read in reads] == [["1/e"]] * 3


def test_outputs_of_different_shapes_are_read_by_module():
    model, x = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 2)), batch()
    with tx.tap(model, nn.Linear, outputs="h"), tx.ExtraContext(model) as ctx:
        y = model(x)
        features = ctx.get_outputs(by_module=True)
        with pytest.raises(ValueError, match="shape"):
            ctx.get_outputs()
    close(features, {"0/h": model[0](x)[None], "1/h": y[None]})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hook": {"e": energy}}, TypeError, "hook= must be a function"),
        ({"gradients": True}, TypeError, "each gradient by a name, or in a mapping"),
        ({"outputs": "h", "op": "sum"}, ValueError, "'sum'"),
        ({"losses": {"e": energy}, "op": "cat"}, ValueError, "goes with outputs="),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        tx.tap(Block(), "", **options)


def test_an_output_without_a_tensor():
    model = Script(lambda self, x: ("text",))
    tx.tap(model, "", outputs="h")
    with tx.ExtraContext(model), pytest.raises(TypeError, match="outputs='h' needs a tensor"):
        model(batch())


def test_paused_and_ignored_functions_do_not_run():
    model, ran = foreign_model(), []

    def noting(name):
        return lambda module, *rest: ran.append((name, module is model[0]))

    functions = {"losses": {"l": noting("loss")}, "metrics": {"m": noting("metric")}}
    tx.tap(model, Block, noting("hook"), before=noting("before"), **functions)
    with tx.ExtraContext(model, ignore="metric/*") as ctx:
        with ctx.paused():
            model(batch())
        assert ran == []
        with ctx.paused(model[1]):
            model(batch())
    assert ran == [("before", True), ("hook", True), ("loss", True)]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_that_only_a_type_checker_can_resolve():
    class Lazy(nn.Module):
        def forward(self, x: Missing) -> Missing:  # noqa: F821
            return x.sin()

    model, twin, _ = tapped_and_hooked(Lazy(), "")
    check_against_hooks(model, twin, [""])
    assert list(tx.extract(model.eval(), "")(batch())) == [""]


@each_checkpoint
def test_backward_after_the_handle_and_the_block(reentrant):
    def hook(module, args, output):
        return output.sin()

    (model, twin), x = checkpointed_model(reentrant), batch(requires_grad=True)
    before, seen = state_of(model), hooked(twin, inner_paths(twin), hook)
    (twin(x).mean() + sum(h.square().mean() for h in seen)).backward()
    with tx.tap(model, "*.inner", hook, losses={"e": energy}), tx.ExtraContext(model) as ctx:
        total = model(x).mean() + ctx.total_loss()
    total.backward()
    close(gradients(model), gradients(twin))
    assert state_of(model) == before


@each_checkpoint
@pytest.mark.parametrize("earlier_tap", [True, False])
def test_a_tap_added_between_forward_and_backward_changes_nothing(reentrant, earlier_tap):
    (model, twin), x = checkpointed_model(reentrant), batch(requires_grad=True)
    twin(x).sum().backward()
    if earlier_tap:
        tx.tap(model, "*.inner", metrics={"e": energy})
    with tx.ExtraContext(model):
        y = model(x)
        tx.tap(model, "*.inner", lambda module, args, output: 3 * output)
        y.sum().backward()
    close(gradients(model), gradients(twin))


@pytest.mark.filterwarnings("ignore:Converting mask without torch.bool")  # torch 2.0's own doing
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("tap_first", [True, False])
@pytest.mark.not_simulated("the encoder makes nested tensors only on a CPU or a GPU")
def test_a_padded_encoder_gives_plain_tensors(tap_first):
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 3, 6)
    mask = {"src_key_padding_mask": torch.tensor([[False, False, True], [False] * 3])}
    expected, before = model.layers[0](x, **mask), state_of(model)
    with torch.no_grad():
        untapped = model(x, **mask)
    early = tx.tap(model, "layers.0", outputs="h") if tap_first else None
    with torch.no_grad(), tx.ExtraContext(model) as ctx:
        with early or tx.tap(model, "layers.0", outputs="h"):
            close(model(x, **mask), untapped)
        close(ctx.get_outputs()["h"][0], expected * ~mask["src_key_padding_mask"][..., None])
    with torch.no_grad():
        close(tx.extract(model, "layers.0")(x, **mask)["layers.0"], expected)
    assert state_of(model) == before


def attention():
    """Torch uses the weights of its `out_proj`, and never calls it."""
    body = lambda self, x: self.attention(x, x, x)[0]  # noqa: E731
    return Script(body, attention=nn.MultiheadAttention(6, 2), other=nn.Identity())


@pytest.mark.parametrize("tap_first", [True, False])
def test_a_module_that_never_runs_is_named_once(tap_first):
    model, where = attention(), ["attention", "attention.out_proj"]
    handle = tx.tap(model, where, outputs="h") if tap_first else None
    with tx.ExtraContext(model):
        handle = handle or tx.tap(model, where, outputs="h")
        model(batch())
    with pytest.warns(UserWarning, match="The tap on 'attention.out_proj' never ran") as caught:
        handle.remove()
        handle.remove()
    assert [warning.filename for warning in caught] == [__file__]


def test_an_idle_tap_that_is_never_removed_is_named_in_the_end():
    model = attention()
    handle = tx.tap(model, "other", outputs="h")
    with pytest.warns(UserWarning, match="'other' never ran") as caught:
        for _ in range(1100):
            with tx.ExtraContext(model):
                pass
        handle.remove()
    assert len(caught) == 1


@pytest.mark.parametrize("named", [True, False])
def test_experts_that_run_only_sometimes_raise_no_alarm(named):
    experts = nn.ModuleDict({"a": Block(), "b": Block()}) if named else foreign_model()
    model = Script(lambda self, x: self.experts["a" if named else 0](x), experts=experts)
    with tx.tap(model, nn.Linear, metrics={"e": energy}), tx.ExtraContext(model) as ctx:
        model(batch())
        assert len(ctx.get_metrics(by_module=True)) == 1


def test_an_error_is_not_followed_by_a_warning_of_idle_taps():
    model = foreign_model()
    handle = tx.tap(model, "1", outputs="h")
    with pytest.raises(RuntimeError, match="shapes"), handle, tx.ExtraContext(model):
        model(torch.ones(2, 2))


def test_no_context_is_not_reported_when_silent_or_without_losses():
    model, twin, _ = tapped_and_hooked(foreign_model(), "0")
    tx.tap(twin, "0", metrics={"e": energy})
    x = batch()
    y = twin(x)
    tx.configure_null_context_behavior("silent")
    close(model(x), y)


@each_checkpoint
def test_nothing_is_kept_alive(reentrant):
    model, twin = checkpointed_model(reentrant)
    handle, outputs = tap_everything(model), []
    tx.tap(model, "0", lambda module, args, output: outputs.append(weakref.ref(output)))
    check_everything(model, twin, model)
    collect_garbage()
    assert outputs and all(output() is None for output in outputs)
    alive = weakref.ref(model[0].inner)
    del model
    collect_garbage()
    assert alive() is None  # though the handle is still there
    handle.remove()
