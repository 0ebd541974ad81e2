"""What a release saved must load in every later one. Add a folder for a new format; never
rewrite an old one. `python -m tests.project.test_stored FOLDER` writes one."""

import contextlib
import io
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

import torchextractx as tx
from tests.helpers.project import ROOT
from tests.models import Stack, close, gradients
from tests_compile import saved_objects
from tests_compile.saved_objects import (
    Logs,
    copy_of,
    energy,
    every_kind,
    kinds_since_0_4,
    kinds_since_0_5,
    kinds_since_0_6,
    our_names_in,
    public,
)
from torchextractx import backward

pytestmark = pytest.mark.needs_torch(2, 13, reason="saved with torch 2.13")
STORED = ROOT / "tests_compile/stored"


def each_folder_with(name):
    folders = sorted(file.parent for file in STORED.glob(f"*/{name}"))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def save(folder):
    folder.mkdir()
    model, x, layer = Stack(1), torch.randn(3, 6), Logs()
    program = torch.export.export(tx.with_extras(model), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of the machine that saved it
    with open(folder / "with_extras.pt2", "wb") as file:
        torch.export.save(program, file)
    traced, changed = torch.fx.symbolic_trace(model), Stack(1)
    changed.load_state_dict(model.state_dict())
    tx.tap(changed, "", metrics={"e": energy})
    tx.inject_losses(changed, {"aux": 0.5})
    layer.activate_logging()
    layer(torch.tensor(3.0))
    objects = {"x": x, "model": model, "traced": traced, "changed": changed, "layer": layer}
    objects |= {"lifted": tx.fx.lift_extras(traced), "wrapped": tx.with_extras(model)}
    torch.save({**objects, "extras": objects["wrapped"](x)[1]}, folder / "objects.pt")
    torch.save(every_kind(), folder / "every_kind.pt")
    torch.save(kinds_since_0_4(), folder / "kinds_since_0_4.pt")
    torch.save(kinds_since_0_5(), folder / "kinds_since_0_5.pt")
    torch.save(kinds_since_0_6(), folder / "kinds_since_0_6.pt")


@pytest.fixture
def old_test_modules(monkeypatch):
    """The first stored file names `energy` and `Logs` in test modules that have since moved."""
    for name in ("tests.test_tap", "tests.test_logging"):
        monkeypatch.setitem(sys.modules, name, saved_objects)


@each_folder_with("objects.pt")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_saved_objects(folder, old_test_modules):
    stored = torch.load(folder / "objects.pt", weights_only=False)
    x, model = stored["x"], stored["model"]
    y, aux, size = model.terms(x)
    program = torch.export.load(folder / "with_extras.pt2").module()
    results = [module(x)[1] for module in (program, stored["lifted"], stored["wrapped"])]
    for extras in (*results, stored["extras"]):
        close((extras.losses, extras.metrics), ({"aux": aux}, {"size": size}))
    with tx.ExtraContext(stored["traced"]) as ctx:
        stored["traced"](x)
        close(ctx.get_losses(by_module=True), {"layers.0/aux": aux})
    with tx.ExtraContext(stored["changed"]) as ctx:
        stored["changed"](x).sum().backward()
        close(ctx.get_metrics()["e"], y.square().mean())
    (y.sum() + 0.5 * aux).backward()
    close(gradients(stored["changed"]), gradients(model))
    assert stored["layer"].log_dict == {"x": 3, "scale": 2}


@pytest.fixture
def stored(folder):
    pytest.importorskip("lightning")
    yield torch.load(folder / "every_kind.pt", weights_only=False)
    backward.CTX.remove_hooks()


@each_folder_with("every_kind.pt")
def test_saved_taps_train_and_their_handles_remove_them(stored):
    x, twin, tapped, encoder = (stored[key] for key in ("x", "model", "tapped", "encoder"))
    (twin.terms(x)[1] + twin.layers[0].mix(x).square().mean()).backward()
    with tx.ExtraContext(tapped) as ctx:
        tapped(x)
        ctx.total_loss().backward()
    close(gradients(tapped), gradients(twin))
    with tx.ExtraContext(encoder) as ctx, torch.no_grad():
        encoder(x[None])
        assert list(ctx.get_metrics(by_module=True)) == ["linear2/e"]
    stored["tap handle"].remove()
    stored["encoder handle"].remove()
    assert not any("forward" in vars(m) for m in (*tapped.modules(), *encoder.modules()))
    assert encoder.activation_relu_or_gelu == 1


@each_folder_with("every_kind.pt")
def test_a_saved_injection_and_saved_extensions_give_gradients(stored):
    x, twin, injected, extended = (stored[key] for key in ("x", "model", "injected", "extended"))
    y, aux, _ = twin.terms(x)
    (y.sum() + aux).backward()
    with tx.ExtraContext(injected):
        injected(x).sum().backward()
    close(gradients(injected), gradients(twin))
    with tx.ExtraContext(extended) as ctx, backward.extensions(*stored["extensions"]):
        extended(x).sum().backward()
        close(ctx.get_metrics(by_module=True)["0/grad_norm"], torch.tensor(6**0.5))
    close(extended[0].weight.grad_batch, x[:, None].expand(3, 2, -1))


@each_folder_with("every_kind.pt")
def test_other_saved_objects(stored):
    x, number = stored["x"], stored["traced number"]
    _, aux, size = stored["model"].terms(x)
    for extras in (stored["lifted"](x)[1], stored["wrapped"](x)[1], stored["extras"]):
        close((extras.losses, extras.metrics), ({"aux": aux}, {"size": size}))
    with tx.ExtraContext(stored["traced"]) as first, tx.ExtraContext(number) as second:
        number(stored["traced"](x))
        close((first.total_loss(), second.get_metrics()["rows"]), (aux, torch.tensor(3)))
    with pytest.raises(tx.LocalizedException, match="Exception in head"):
        stored["named"](x.T)
    assert list(map(str, stored["errors"])) == ["Exception in head", "Raised in module 'a'"]
    assert stored["layer"].log_dict["abs-max_x"] == 5
    assert not stored["null context"].active
    assert stored["public"] == {name: public(name) for name in stored["public"]}


@each_folder_with("every_kind.pt")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_saved_callback_trains_with_its_weights(stored):
    import lightning

    x, twin = stored["x"], stored["model"]

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    module = Module()
    module.net = copy_of(twin)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, callbacks=[stored["callback"]], **quiet
    )
    seen = []
    module.on_after_backward = lambda: seen.extend(g.clone() for g in gradients(module))
    trainer.fit(module, torch.utils.data.DataLoader(x, batch_size=len(x)))
    y, aux, _ = twin.terms(x)
    (y.sum() + 0.5 * aux).backward()
    close(seen, gradients(twin))


@each_folder_with("kinds_since_0_4.pt")
def test_a_saved_extractor_hook_and_report(folder):
    stored = torch.load(folder / "kinds_since_0_4.pt", weights_only=False)
    x, hooked = stored["x"], stored["hooked"]
    close(stored["extractor"](x), {"layers.0.mix": stored["model"].layers[0].mix(x)})
    expected = 2 * hooked(x / 2)  # without a context, the tap does not run
    with tx.ExtraContext(hooked) as ctx:
        hooked(x).sum().backward()
        close((ctx.get_outputs()["h"], ctx.get_gradients()["h"]), (expected, [torch.ones(3, 2)]))
    stored["handle"].remove()
    assert "forward" not in vars(hooked[0]) and str(stored["report"]) == stored["report as text"]


@each_folder_with("kinds_since_0_5.pt")
def test_a_saved_monitor_call_tap_and_statistics(folder):
    stored = torch.load(folder / "kinds_since_0_5.pt", weights_only=False)
    x, model, stats = stored["x"], stored["model"], stored["stats"]
    assert str(stats) == stored["stats as text"] and stats.first_nonfinite().key == "bad"
    assert stats["bad"].nonfinite == 1 and "bad/rms" in stats.scalars()
    bent = model.layers[0].mix(x).tanh()
    with tx.ExtraContext(model) as ctx:
        (model(x).sum() + ctx.total_loss()).backward()
        close(ctx.get_losses()["e"], bent.square().mean())
        for key, row in ctx.get_stats().items():
            assert row.rms == pytest.approx(stats[key].rms, rel=1e-4)
        assert len(ctx.get_stats()) == len(stats) - 1 > 2
    assert list(stored["by module"](x)[1].losses) == ["layers.0/aux"]
    assert sorted(map(repr, tx.taps(model))) == sorted(map(repr, stored["handles"]))
    for handle in stored["handles"]:
        handle.remove()
    assert tx.taps(model) == [] and stored["public"] == [
        tx.add_stats,
        tx.monitor,
        tx.plot_stats,
        tx.taps,
    ]


@each_folder_with("kinds_since_0_6.pt")
def test_a_saved_comparison_and_the_handle_of_an_injection(folder):
    stored = torch.load(folder / "kinds_since_0_6.pt", weights_only=False)
    model, report = stored["model"], stored["report"]
    assert report.first.module == "layers.0.mix" and report.table() == stored["table"]
    assert len(tx.taps(model)) == 1 and stored["public"] == [tx.compare]
    model.injection.remove()
    assert tx.taps(model) == []


@each_folder_with("objects.pt")
def test_a_saved_injection_keeps_its_scale(folder, old_test_modules):
    """One from before the scale had to be stated has the scale 1."""
    model = torch.load(folder / "objects.pt", weights_only=False)["changed"]
    is_old = tuple(map(int, folder.name.split("."))) < (0, 6)
    refusal = pytest.raises(RuntimeError, match="multiplied or divided")
    with tx.ExtraContext(model), contextlib.nullcontext() if is_old else refusal:
        (0 * model(torch.ones(3, 6)).sum()).backward()
        assert model.layers[0].critic.weight.grad.any()


def test_the_names_that_a_fresh_pickle_holds():
    """Every name here must load for ever. Think twice before adding one."""
    pytest.importorskip("lightning")
    file = io.BytesIO()
    torch.save([every_kind(), kinds_since_0_4(), kinds_since_0_5(), kinds_since_0_6()], file)
    names = our_names_in(io.BytesIO(file.getvalue()))
    backward.CTX.remove_hooks()
    assert_expected_inline(
        "\n".join(names),
        """\
torchextractx.Extras
torchextractx._attach.extract.Extractor
torchextractx._attach.extract.extract
torchextractx._attach.firing.Tap
torchextractx._attach.inject.Injector
torchextractx._attach.inject.end_injection
torchextractx._attach.inject.inject_losses
torchextractx._attach.layer_logging.LoggingMixin
torchextractx._attach.layer_logging.locate_logging_mixins
torchextractx._attach.listing.taps
torchextractx._attach.monitor.monitor
torchextractx._attach.site.blank_site
torchextractx._attach.tap.end_taps
torchextractx._attach.tap.tap
torchextractx._attach.wrapper.blank_wrapper
torchextractx._batches.batch.get_data_from_batch_or_outputs
torchextractx._batches.detach.detach_tensors
torchextractx._compare.report.Comparison
torchextractx._compare.report.Row
torchextractx._compare.verdict.compare
torchextractx._contexts.calls.add_loss
torchextractx._contexts.calls.add_metric
torchextractx._contexts.calls.add_output
torchextractx._contexts.calls.add_stats
torchextractx._contexts.calls.is_recomputing
torchextractx._contexts.calls.watch
torchextractx._contexts.extra.ExtraContext
torchextractx._contexts.keras.disable_keras_style_api
torchextractx._contexts.keras.enable_keras_style_api
torchextractx._contexts.keras.is_keras_style_api_enabled
torchextractx._contexts.lookup.get_context
torchextractx._contexts.null.NullContext
torchextractx._contexts.null.configure_null_context_behavior
torchextractx._contexts.null.get_null_context_behavior
torchextractx._contexts.report.GradientReport
torchextractx._contexts.report.GradientRow
torchextractx._export.passes.lift_extras
torchextractx._export.passes.strip_extras
torchextractx._plot.plot_stats
torchextractx._python.handle.Handle
torchextractx._store.stats.FirstNonfinite
torchextractx._store.stats.Row
torchextractx._store.stats.Stats
torchextractx._tracebacks.decorators.LocalizedException
torchextractx._tracebacks.decorators._new_decorated
torchextractx._tracebacks.decorators.localized
torchextractx._tracebacks.decorators.localized_module
torchextractx._tracebacks.notes.Location
torchextractx._tracebacks.notes.localize
torchextractx.backward._builtin.BatchGrad
torchextractx.backward._builtin.BatchL2Grad
torchextractx.backward._builtin.GradStats
torchextractx.backward._builtin.SumGradSquared
torchextractx.backward._builtin.Variance
torchextractx.backward._extend.ModuleHooks
torchextractx.backward._extend.extend
torchextractx.backward._extended.Tree
torchextractx.backward._extension.BackpropExtension
torchextractx.backward._state.CTX
torchextractx.backward._state.extensions
torchextractx.integrations._options.Options
torchextractx.integrations.lightning.ExtraContextCallback
torchextractx.with_extras""",
    )


if __name__ == "__main__":
    save(Path(sys.argv[1]))
