import contextlib
import copy
import csv
import functools
import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import torchextractx as tx
from tests.helpers.observed import check_rows
from tests.integrations.oracle import (
    MONITORED,
    RATE,
    WEIGHTS,
    HostReads,
    Varied,
    by_hand,
    by_layer,
    check_clean,
    check_entry,
    check_parameters,
    check_steps,
    chunks,
    joined,
    logged_stats,
    means,
    run_example,
    samples,
    schedule,
    stats_by_hand,
    stats_to_log,
    tensorboard_scalars,
    varied_metrics,
)
from tests.models import Layer, Stack, close, is_unbound
from torchextractx.backward import CTX, GradStats, extend, extensions

pl = pytest.importorskip("lightning.pytorch")

from torchextractx.integrations.lightning import ExtraContextCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    "ignore:.*but not used",
    "ignore:.*LeafSpec.* is deprecated",
    "ignore:The number of training batches",
    "ignore:You defined a `validation_step` but have no",
)

DATA = samples(14)
BATCHES = chunks(DATA, 2)


class Steps:
    def __init__(self, **options):
        super().__init__()
        self.net = Stack(**options)

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)

    def terms(self, batch, window=None):
        y, aux, size = self.net.terms(batch)
        return y.square().mean(), aux, size


class Model(Steps, pl.LightningModule):
    pass


class Evaluated(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.net(batch).square().mean(), batch_size=1)

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)


def loader(data=DATA):
    return DataLoader(data, batch_size=2)


def trainer_for(weights=WEIGHTS, callbacks=(), package=pl, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, **quiet}
    ours = {
        name: options.pop(name)
        for name in ("by_module", "ignore", "on_step", "on_stats")
        if name in options
    }
    callbacks = [*callbacks, ExtraContextCallback(weights, **ours)]
    return package.Trainer(callbacks=callbacks, **{**defaults, **options})


def check_fit(model, weights=WEIGHTS, *, prepare=lambda model: model, **options):
    """Seven batches in windows of three. Lightning divides the short last one by three too."""
    twin = copy.deepcopy(model)
    trainer = trainer_for(weights, accumulate_grad_batches=3, **options)
    trainer.fit(prepare(model), loader())
    seen = by_hand(twin, chunks(BATCHES, 3), twin.terms, weights, divisor=3)
    check_parameters(model, twin)
    return trainer, seen


def csv_rows(logger, key):
    with open(Path(logger.log_dir) / "metrics.csv") as file:
        return {int(row["step"]): row for row in csv.DictReader(file) if row.get(key)}


def evaluated(model, batches):
    terms = [[value.item() for value in model.terms(x)] for x in batches]
    rows = [dict(zip(["loss", "loss/aux", "size"], row, strict=True)) for row in terms]
    return means(rows, rows[0])


# The objective


@pytest.mark.parametrize("weights", [None, WEIGHTS, {"aux": torch.tensor(2.0)}, schedule])
def test_accumulation_matches_a_hand_written_loop(weights):
    model = Model()
    trainer, _ = check_fit(model, weights)
    check_clean(model)
    assert "training_step" not in vars(trainer.strategy)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    plugin = pl.plugins.MixedPrecision(precision, "cpu", scaler)
    model = Model()
    twin = copy.deepcopy(model)
    trainer_for(plugins=[plugin], accumulate_grad_batches=3).fit(model, loader())
    terms = torch.autocast("cpu", torch.float16 if scaler else torch.bfloat16)(twin.terms)
    by_hand(twin, chunks(BATCHES, 3), terms, divisor=3)
    check_parameters(model, twin, atol=3e-4)
    assert scaler is None or scaler.get_scale() == 256


class NeedsInputGradient(Model):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch.requires_grad_(), batch_idx)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    trainer, seen = check_fit(NeedsInputGradient(reentrant=reentrant), log_every_n_steps=3)
    check_entry(trainer.callback_metrics, means(joined(seen)))


@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize("whole", [True, False], ids=["the module", "an inner model"])
def test_compiled_once_without_breaks(backend, whole):
    def prepare(model):
        if whole:
            return torch.compile(model, backend=backend, fullgraph=True)
        model.net.compile(backend=backend, fullgraph=True)
        return model

    trainer, seen = check_fit(Model(), schedule, prepare=prepare, log_every_n_steps=1)
    assert len(backend.graphs) == 1
    check_entry(trainer.callback_metrics, means(seen[-1]))


@pytest.mark.needs_torch(2, 11)
def test_a_compiled_step_logs_through_the_context(backend):
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            tx.get_context(self).log("main", loss)
            return {"loss": loss}

    compiled = functools.partial(torch.compile, backend=backend, fullgraph=True)
    trainer, seen = check_fit(Logging(), prepare=compiled)
    assert len(backend.graphs) == 1
    check_entry(trainer.callback_metrics, means(seen[-1], ["main"]))


@pytest.mark.needs_torch(2, 11)
def test_a_compiled_module_is_compiled_once_more_for_validation(backend):
    class Quiet(Model):  # `self.log` does not compile
        def validation_step(self, batch, batch_idx):
            return self.net(batch)

    model, trainer = Quiet(), trainer_for(max_epochs=2, val_check_interval=3)
    trainer.fit(torch.compile(model, backend=backend, fullgraph=True), loader(), loader())
    assert len(backend.graphs) == 2
    (result,) = trainer.validate(model, loader(), verbose=False)
    check_entry(result, means([evaluated(model, BATCHES)]), "val_")
    assert len(backend.graphs) <= 3  # `validate` alone runs in inference mode


def test_resuming_continues_the_schedule():
    first, second = Model(), Model()
    twin = copy.deepcopy(first)
    trainer = trainer_for(schedule, accumulate_grad_batches=3)
    trainer.fit(first, loader())
    trainer.save_checkpoint("half.ckpt")
    trainer = trainer_for(schedule, accumulate_grad_batches=3, max_epochs=2)
    trainer.fit(second, loader(), ckpt_path="half.ckpt", weights_only=True)
    by_hand(twin, chunks(BATCHES, 3) * 2, twin.terms, schedule, divisor=3)
    check_parameters(second, twin)


def test_a_step_may_return_a_dict():
    class WithDict(Model):
        def training_step(self, batch):
            return {"loss": super().training_step(batch, 0), "batch": batch}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert outputs["batch"] is batch

    check_fit(WithDict())


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_returns_none_is_skipped():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 2 else loss

    model = Skipping()
    twin = copy.deepcopy(model)
    trainer_for().fit(model, loader())
    by_hand(twin, chunks(BATCHES[::2], 1), twin.terms)
    check_parameters(model, twin)


def test_a_context_opened_by_hand_needs_no_callback():
    class ByHand(Model):
        def training_step(self, batch, batch_idx):
            with tx.ExtraContext(self) as ctx:
                return super().training_step(batch, batch_idx) + ctx.total_loss(WEIGHTS)

    model = ByHand()
    twin = copy.deepcopy(model)
    trainer = trainer_for(accumulate_grad_batches=3)
    with pytest.raises(ValueError, match="use get_context"):
        trainer.fit(model, loader())
    trainer = trainer_for(accumulate_grad_batches=3)
    trainer.callbacks.clear()
    trainer.fit(model, loader())
    by_hand(twin, chunks(BATCHES, 3), twin.terms, divisor=3)
    check_parameters(model, twin)


class Reading(Model):
    def __init__(self, adds):
        super().__init__()
        self.adds = adds

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        aux = tx.get_context(self).total_loss(WEIGHTS)
        return loss + aux if self.adds else loss


def test_only_a_loss_that_counts_twice_is_reported():
    check_fit(Reading(adds=False))
    with pytest.raises(RuntimeError, match=r"'aux'.*counts twice"):
        trainer_for().fit(Reading(adds=True), loader())
    model = Reading(adds=True)
    twin = copy.deepcopy(model)
    trainer_for({"aux": 0}).fit(model, loader())
    by_hand(twin, chunks(BATCHES, 1), twin.terms)
    check_parameters(model, twin)


@pytest.mark.needs_torch(2, 11)
@pytest.mark.parametrize("whole", [True, False], ids=["the module", "an inner model"])
def test_a_compiled_step_may_read_the_losses_but_not_add_them(backend, whole):
    class Logging(Reading):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            tx.get_context(self).log("seen", tx.get_context(self).losses["aux"][0])
            return loss

    def prepare(model):
        if whole:
            return torch.compile(model, backend=backend, fullgraph=True)
        model.net.compile(backend=backend, fullgraph=True)
        return model

    check_fit(Logging(adds=False), prepare=prepare)
    assert len(backend.graphs) == 1
    with pytest.raises(RuntimeError, match=r"'aux'.*counts twice"):
        trainer_for().fit(prepare(Logging(adds=True)), loader())
    model = Logging(adds=True)
    twin = copy.deepcopy(model)
    trainer_for({"aux": 0}).fit(prepare(model), loader())
    by_hand(twin, chunks(BATCHES, 1), twin.terms)
    check_parameters(model, twin)


class Manual(Reading):
    def __init__(self, adds):
        super().__init__(adds)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        step = super().training_step if self.adds else super(Reading, self).training_step
        self.manual_backward(step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


def test_manual_optimization_adds_the_losses_itself():
    model = Manual(adds=True)
    twin = copy.deepcopy(model)
    trainer = trainer_for(None, log_every_n_steps=7)
    trainer.fit(model, loader())
    seen = by_hand(twin, chunks(BATCHES, 1), twin.terms)
    check_parameters(model, twin)
    check_entry(trainer.callback_metrics, means(joined(seen)))


@pytest.mark.parametrize(("weights", "error"), [(None, RuntimeError), (WEIGHTS, ValueError)])
def test_manual_optimization_that_would_lose_them_is_refused(weights, error):
    model = Manual(adds=weights is not None)
    with pytest.raises(error, match=r"manual optimization.*total_loss\(weights\)"):
        trainer_for(weights).fit(model, loader())
    check_clean(model)


def test_manual_optimization_reports_a_forward_after_the_last_read():
    class Late(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.net(batch)

    with pytest.warns(UserWarning, match="'aux' train nothing"):
        trainer_for(None).fit(Late(adds=True), loader())


def on_two_ranks(rank, folder, options):
    class Uneven(Evaluated):
        def training_step(self, batch, batch_idx):
            if rank == 1:
                tx.add_metric(self, "lonely", batch_idx)
            return super().training_step(batch, batch_idx)

    model, logger = Uneven(), pl.loggers.CSVLogger(folder, version=0)
    twin, shares = copy.deepcopy(model), [DATA, samples(14, seed=2)]
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank)):
        trainer = trainer_for(
            schedule,
            strategy=pl.strategies.DDPStrategy(**options),
            devices=2,
            accumulate_grad_batches=3,
            use_distributed_sampler=False,
            logger=logger,
            log_every_n_steps=3,
        )
        trainer.fit(model, loader(shares[rank]), loader(shares[rank]))
    windows = zip(*[chunks(chunks(share, 2), 3) for share in shares], strict=True)
    seen = by_hand(twin, map(joined, windows), twin.terms, schedule, divisor=6)
    check_parameters(model, twin)
    expected = {"lonely": 3, **means(joined(seen))}
    check_entry(trainer.callback_metrics, expected)
    if rank == 0:
        check_entry(csv_rows(logger, "loss/aux")[2], expected)
    pooled = evaluated(twin, chunks(torch.cat(shares), 2))
    check_entry(trainer.callback_metrics, means([pooled]), "val_")
    if rank == 0:  # a trainer on one device must not wait for the other rank
        (alone,) = trainer_for().validate(model, loader(), verbose=False)
        check_entry(alone, evaluated(twin, BATCHES), "val_")


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_ddp(ranks, tmp_path, options):
    ranks(on_two_ranks, tmp_path, options)


def test_the_standalone_package():
    standalone = pytest.importorskip("pytorch_lightning")

    class Standalone(Steps, standalone.LightningModule):
        pass

    assert isinstance(ExtraContextCallback(), standalone.Callback)
    trainer, seen = check_fit(Standalone(), package=standalone, log_every_n_steps=3)
    check_entry(trainer.callback_metrics, means(joined(seen)))


# Logging


def test_loggers_get_each_window_untouched_by_validation():
    pytest.importorskip("tensorboard")
    model, held_out = Evaluated(depth=1, layer=Varied), 5 * samples(5, seed=3)
    twin = copy.deepcopy(model)
    loggers = [pl.loggers.CSVLogger("csv"), pl.loggers.TensorBoardLogger("board")]
    options = {"accumulate_grad_batches": 3, "log_every_n_steps": 2, "val_check_interval": 2}
    trainer_for(logger=loggers, max_epochs=2, **options).fit(model, loader(), loader(held_out))
    windows = chunks(BATCHES, 3) * 2
    seen = by_hand(twin, windows, twin.terms, divisor=3)
    rows, events = csv_rows(loggers[0], "loss/aux"), tensorboard_scalars("board")
    assert list(rows) == [1, 3, 5]
    for step, row in rows.items():
        span = slice(step - 1, step + 1)
        expected = {**means(joined(seen[span])), **varied_metrics(joined(windows[span]))}
        check_entry(row, expected)
        check_entry(events[step], expected)
    validations = csv_rows(loggers[0], "val_loss/aux")
    assert validations.keys() == csv_rows(loggers[0], "val_loss").keys() != set()
    for step, row in validations.items():
        check_entry(row, varied_metrics(chunks(held_out, 2), by_rows=True), "val_")
        check_entry(events[step], varied_metrics(chunks(held_out, 2), by_rows=True), "val_")


def test_a_term_that_is_no_longer_recorded_is_no_longer_logged():
    class Early(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx < 2:
                tx.get_context(self).add_metric("early", batch_idx)
            tx.get_context(self).log("direct", float(batch_idx))
            return super().training_step(batch, batch_idx)

    logger = pl.loggers.CSVLogger("csv")
    trainer_for(logger=logger, log_every_n_steps=2).fit(Early(), loader())
    assert {step: row["early"] for step, row in csv_rows(logger, "early").items()} == {1: "0.5"}
    assert list(csv_rows(logger, "direct")) == [1, 3, 5]
    assert list(csv_rows(logger, "size")) == [1, 3, 5, 6]  # the last when training ends


def test_evaluation_has_its_prefix_and_leaves_its_loss_alone():
    model, other = Evaluated(), samples(4, seed=3)
    trainer = trainer_for()
    results = trainer.validate(model, [loader(), loader(other)], verbose=False)
    for index, (result, data) in enumerate(zip(results, [DATA, other], strict=True)):
        assert len(result) == 3
        check_entry(result, evaluated(model, chunks(data, 2)), "val_", f"/dataloader_idx_{index}")
    (result,) = trainer.test(model, loader())
    check_entry(result, means([evaluated(model, BATCHES)]), "test_")
    check_clean(model)


def test_a_checkpoint_can_monitor_a_term():
    model, saver = Evaluated(), pl.callbacks.ModelCheckpoint("saved", monitor="val_loss/aux")
    trainer_for(callbacks=[saver], enable_checkpointing=True).fit(model, loader(), loader())
    assert saver.best_model_score.item() == pytest.approx(evaluated(model, BATCHES)["loss/aux"])


def test_prediction_has_a_context():
    class Predicting(Model):
        def predict_step(self, batch):
            self.net(batch)
            return tx.get_context(self).get_metrics()["size"]

    model = Predicting()
    close(trainer_for().predict(model, loader()), [model.terms(x)[2] for x in BATCHES])


def test_only_logging_steps_and_the_end_wait_for_the_device():
    trainer = trainer_for(log_every_n_steps=40, max_epochs=1)
    with HostReads(lambda: trainer.global_step) as reads:
        trainer.fit(Model(depth=1, layer=Varied), loader(samples(90)))
    assert reads.times == {40, 45}


def test_a_name_that_the_module_logs_is_refused():
    class Clashing(Layer):
        def forward(self, x):
            tx.add_metric(self, "loss", 1.0)
            return super().forward(x)

    with pytest.raises(ValueError, match="'loss' would be logged as 'val_loss'"):
        trainer_for().validate(Evaluated(layer=Clashing), loader())


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_validation_epoch_end"])
def test_a_name_that_the_module_logs_later_is_refused(hook):
    key = "size" if "train" in hook else "val_size"
    model = type("Late", (Evaluated,), {hook: lambda self: self.log(key, 1.0)})()
    with pytest.raises(ValueError, match=f"logged as '{key}'"):
        trainer_for(num_sanity_val_steps=0).fit(model, loader(), loader())


def test_by_module():
    class Frozen(Evaluated):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    model, trainer = Frozen(), trainer_for(by_module=True)
    trainer.fit(model, loader(), loader())
    check_entry(trainer.callback_metrics, by_layer(model.net, BATCHES))
    check_entry(trainer.callback_metrics, by_layer(model.net, BATCHES), "val_")


def test_ignore_follows_the_step_and_skips_the_work():
    def costly(*call):
        calls.append(trainer.global_step)
        return 1.0

    model, calls, logger = Evaluated(), [], pl.loggers.CSVLogger("csv")
    tx.tap(model, "net", metrics={"costly": costly})
    options = {"logger": logger, "log_every_n_steps": 1}
    trainer = trainer_for(ignore=lambda step: () if step % 3 == 2 else "*/costly", **options)
    trainer.fit(model, loader(), loader())
    assert calls == list(csv_rows(logger, "costly")) == [2, 5]


def test_on_step_follows_each_optimizer_step():
    model, steps = Model(), []
    twin = copy.deepcopy(model)
    check_fit(model, on_step=lambda metrics: steps.append((metrics, copy.deepcopy(model.net))))
    check_steps(steps, twin, chunks(BATCHES, 3), divisor=3)


def test_modules_find_the_batch():
    model, seen = Evaluated(), []
    tx.tap(model, "net", lambda module, *call: seen.append(tx.get_context(module)["batch"]))
    trainer_for(num_sanity_val_steps=0).fit(model, loader(), loader())
    close(seen, BATCHES * 2)


def test_a_pass_with_gradients_off_stays_out():
    class Taught(Model):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                self.net(5 * batch)
                tx.add_loss(self, "idle", batch.sum())
                tx.add_metric(self, "alone", 3.0)
            return super().training_step(batch, batch_idx)

    trainer, seen = check_fit(Taught())
    check_entry(trainer.callback_metrics, {"alone": 3, **means(joined(seen))})
    assert "loss/idle" not in trainer.callback_metrics


@pytest.mark.parametrize("validates", [False, True])
def test_a_short_epoch_reaches_the_callbacks_and_at_last_the_logger(validates):
    model, logger = Evaluated(), pl.loggers.CSVLogger("csv")
    twin = copy.deepcopy(model)
    saver = pl.callbacks.ModelCheckpoint("saved", monitor="loss/aux", save_top_k=2)
    options = {"callbacks": [saver], "enable_checkpointing": True, "logger": logger}
    trainer_for(max_epochs=2, **options).fit(model, loader(), loader() if validates else None)
    seen = joined(by_hand(twin, chunks(BATCHES * 2, 1), twin.terms))
    scores = [means(seen[:7])["loss/aux"], means(seen)["loss/aux"]]
    assert [score.item() for score in saver.best_k_models.values()] == pytest.approx(scores)
    ((step, row),) = csv_rows(logger, "loss/aux").items()
    assert step == 13
    check_entry(row, {"epoch": 1, **means(seen)})


# Setting up and leaving


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (lambda step: 0.1, TypeError, r"loss_weights\(0\) returned a float"),
        (lambda step: {"aux": "1"}, TypeError, "weight of the loss 'aux'"),
        ({"axu": 1}, UserWarning, "'axu' matches no recorded loss.*'aux'"),
    ],
)
def test_bad_weights_are_reported_and_leave_nothing_behind(weights, error, message):
    model, trainer = Model(), trainer_for(weights)
    with pytest.raises(error, match=message):
        trainer.fit(model, loader())
    check_clean(model)
    assert "training_step" not in vars(trainer.strategy)


def test_bad_arguments():
    with pytest.raises(TypeError, match="loss_weights must be a mapping"):
        ExtraContextCallback(0.01)
    with pytest.raises(TypeError, match="weight of the loss 'aux'"):
        ExtraContextCallback({"aux": None})
    with pytest.raises(ValueError, match="more than one"):
        trainer_for(callbacks=[ExtraContextCallback()]).fit(Model(), loader())


def test_a_failure_names_the_module_and_the_callback_serves_again():
    model, trainer = Model(), trainer_for()
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError) as failure:
        trainer.fit(model, loader(DATA[:, :3]))
    assert "net.layers.0.mix" in str(getattr(failure.value, "__notes__", failure.value))
    check_clean(model)
    again = trainer_for()
    again.callbacks = trainer.callbacks
    again.fit(model, loader())
    by_hand(twin, chunks(BATCHES, 1), twin.terms)
    check_parameters(model, twin)


def test_copies_made_during_training_hold_nothing_of_ours():
    class Copier(pl.Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            assert b"torchextractx" not in pickle.dumps(pl_module)
            self.twin = pickle.loads(pickle.dumps(trainer.callbacks[-1]))

    copier = Copier()
    check_fit(Model(), callbacks=[copier])
    assert isinstance(copier.twin, ExtraContextCallback)


def test_the_trial_steps_of_a_tuner_have_the_losses_and_are_not_logged():
    class Tuned(Model):
        lr = RATE

        def on_before_backward(self, loss):
            losses.append(loss.item())

    model, losses = Tuned(), []
    twin = copy.deepcopy(model)
    finder = pl.callbacks.LearningRateFinder(RATE, 2 * RATE, 4, update_attr=False)
    trainer = trainer_for(callbacks=[finder], log_every_n_steps=7)
    trainer.fit(model, loader())
    seen = by_hand(twin, chunks(BATCHES, 1), twin.terms)
    assert len(losses) == 4 + 7 and losses[0] == pytest.approx(seen[0][0]["total"])
    check_entry(trainer.callback_metrics, means(joined(seen)))


def test_the_example(capsys):
    run_example("lightning_callback.py")
    output = capsys.readouterr().out
    assert "val_loss/balance" in output and "val_load/3" in output


@pytest.mark.parametrize("scaled", [False, True])
def test_a_monitor(scaled):
    model, history = Evaluated(), {}
    expected = stats_by_hand(copy.deepcopy(model), chunks(BATCHES, 3), divisor=3)
    scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=1)
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    plugin.forward_context = contextlib.nullcontext  # scaled, but in float32
    tx.monitor(model, MONITORED)
    trainer = trainer_for(
        on_stats=history.__setitem__,
        ignore=lambda step: "stats/*" if step == 1 else (),
        accumulate_grad_batches=3,
        plugins=[plugin] if scaled else [],
    )
    trainer.fit(model, loader(), loader())
    assert list(history) == [0, 2]
    for step, stats in history.items():
        check_rows(stats, expected[step])
    assert logged_stats(trainer.callback_metrics) == stats_to_log(history[2])


def test_the_first_nonfinite_value_gets_one_warning():
    model, data = Model(), DATA.clone()
    data[4:, 0] = torch.nan
    tx.monitor(model, "*.mix")
    with pytest.warns(
        UserWarning, match=r"Step 2 is not finite.*'net.layers.0.mix/output'"
    ) as seen:
        trainer_for().fit(model, loader(data))
    assert sum("not finite" in str(warning.message) for warning in seen) == 1


def test_an_overflow_under_a_loss_scaler_is_routine():
    model, history = Model(), {}
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**24))
    tx.monitor(model, "*.mix")
    trainer_for(plugins=[plugin], on_stats=history.__setitem__).fit(model, loader())
    assert history[0].first_nonfinite().key.endswith(".grad")


def test_a_monitor_under_manual_optimization():
    class Manual(Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.optimizers().zero_grad()
            self.manual_backward(loss + tx.get_context(self).total_loss(WEIGHTS))
            self.optimizers().step()

    model, history = Manual(), {}
    model.automatic_optimization = False
    expected = stats_by_hand(copy.deepcopy(model), chunks(BATCHES, 1))
    tx.monitor(model, MONITORED)
    trainer_for(None, on_stats=history.__setitem__).fit(model, loader())
    check_rows(history[6], expected[6])


def test_what_is_recorded_during_backward_is_logged():
    class Extended(Model):
        def backward(self, loss):
            with extensions(GradStats("pull")):
                loss.backward()

    model = Extended()
    extend(model.net.layers[0].critic)
    try:
        trainer = trainer_for(max_steps=1)
        trainer.fit(model, loader())
    finally:
        CTX.remove_hooks()
    assert trainer.callback_metrics["pull"] > 0


def test_a_loss_from_backward_is_reported_and_an_error_there_leaves_nothing_bound():
    class Late(Model):
        def on_after_backward(self):
            tx.add_loss(self, "late", self.net.layers[0].mix.bias.sum())

    model = Late()
    with pytest.raises(RuntimeError, match="'late' were recorded after"):
        trainer_for().fit(model, loader())
    assert is_unbound(model)
