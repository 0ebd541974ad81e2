"""What the trainers log, on the real things, against figures worked out by hand."""

import copy
import importlib.util
import json
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchextractx as tx
from tests.helpers.ranks import WORLD
from tests.integrations.oracle import launched
from tests.stacks.mixtral import with_mixin
from tests.stacks.two_ranks import import_deepspeed

transformers = pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

from torchextractx.integrations.lightning import ExtraContextCallback  # noqa: E402
from torchextractx.integrations.transformers import ExtraContextTrainer  # noqa: E402

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs it")
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(workers|pin_memory|DistributedSampler|val_dataloader)"
)
QUIET = dict.fromkeys(
    ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x, labels=None):
        h = self.first(x.to(self.first.weight.dtype))
        tx.add_loss(self, "l1", h.abs().mean())
        tx.add_metric(self, "size", h.square().mean())
        tx.add_metric(self, "rows", len(x), op="sum")
        y = self.head(h)
        return {"loss": y.float().square().mean() / 100, "logits": y}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, x):
        return self.net(x)["loss"]

    def validation_step(self, x):
        output = self.net(x)
        self.gathered = self.all_gather(output["logits"])
        self.log("val_loss", output["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def arguments(**options):
    fixed = dict(report_to="none", use_cpu=True, save_strategy="no", logging_steps=1, max_steps=1)
    return transformers.TrainingArguments("run", **fixed | options)


def data_of(x):
    return [{"x": row, "labels": row[0]} for row in x]


def uneven(rows):
    return torch.randn(rows, 4) * torch.arange(1, rows + 1)[:, None]


def check_evaluation(found, prefix, net, x):
    h = net.first(x)
    figures = [float(found[prefix + name]) for name in ("loss/l1", "size", "rows")]
    assert figures == pytest.approx([h.abs().mean().item(), h.square().mean().item(), len(x)])


class Gathering(ExtraContextTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        assert self.accelerator.gather_for_metrics(inputs["x"]).shape[1] == 4
        return super().compute_loss(model, inputs, *args, **kwargs)


def evaluate_under_transformers(rank, rows):
    net, x = Net(), uneven(rows)
    with launched(rank, MASTER_PORT=1):
        options = arguments(per_device_eval_batch_size=4, ddp_backend="gloo")
        found = Gathering(net, options).predict(data_of(x))
    check_evaluation(found.metrics, "test_", net, x)
    torch.testing.assert_close(torch.tensor(found.predictions), net.head(net.first(x)))


def evaluate_under_lightning(rank, rows):
    module, x = Module(), uneven(rows)
    with launched(rank, MASTER_PORT=1):
        callbacks = [ExtraContextCallback()]
        options = dict(accelerator="cpu", devices=WORLD, strategy="ddp", logger=False, **QUIET)
        trainer = lightning.Trainer(callbacks=callbacks, **options)
        (found,) = trainer.validate(module, DataLoader(x, 4), verbose=False)
    check_evaluation(found, "val_", module.net, x)


@pytest.mark.parametrize("rows", [9, 11, 14, 16])
@pytest.mark.parametrize("evaluate", [evaluate_under_transformers, evaluate_under_lightning])
def test_evaluation_on_ranks_that_do_not_divide_the_set(ranks, evaluate, rows):
    ranks(evaluate, rows)


def test_a_short_last_batch():
    module, x = Module(), uneven(9)
    found = ExtraContextTrainer(module.net, arguments()).evaluate(data_of(x))
    check_evaluation(found, "eval_", module.net, x)
    trainer = lightning.Trainer(callbacks=[ExtraContextCallback()], logger=False, **QUIET)
    check_evaluation(trainer.validate(module, DataLoader(x, 4))[0], "val_", module.net, x)


def under_deepspeed(rank, precision):
    net, x, steps = Net(), torch.randn(8, 4), {}
    twin = copy.deepcopy(net)
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto") | precision
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000}
    with launched(rank, DS_ACCELERATOR="cpu", MASTER_PORT=1):
        accelerator = import_deepspeed().get_accelerator()
        accelerator.is_fp16_supported = lambda: True  # torch computes it on any CPU
        options = arguments(
            deepspeed=config, fp16="fp16" in config, optim="sgd", per_device_train_batch_size=4
        )
        tx.monitor(net, "first")
        trainer = ExtraContextTrainer(
            net,
            options,
            train_dataset=data_of(x),
            on_stats=steps.__setitem__,
            loss_weights={"l1": 0.01},
        )
        trainer.train()
        with tx.ExtraContext(net) as ctx, pytest.raises(RuntimeError, match="ZeRO"):
            ctx.get_stats(parameters=True)
    h = twin.first(x)
    (gradient,) = torch.autograd.grad(
        WORLD * (twin.head(h).square().mean() + h.abs().mean()) / 100, h
    )
    expected = gradient.square().mean().sqrt().item()
    assert steps[0]["first/output.grad"].rms == pytest.approx(expected, rel=0.02)


@needs_deepspeed
@pytest.mark.parametrize(
    "precision",
    [{"torch_autocast": {"enabled": True, "dtype": "float16"}}, {"fp16": {"enabled": True}}],
    ids=["torch_autocast", "fp16"],
)
def test_the_scale_of_deepspeed_is_taken_out(ranks, precision):
    ranks(under_deepspeed, precision)


@pytest.fixture
def mlflow_keys(tmp_path, monkeypatch):
    mlflow, address = pytest.importorskip("mlflow"), (tmp_path / "store").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    mlflow.set_tracking_uri(address)

    def keys():
        mlflow.flush_async_logging()
        client = mlflow.MlflowClient(address)
        runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
        return {key for run in runs for key in run.data.metrics}

    keys.address = address
    return keys


def test_mlflow_under_lightning(mlflow_keys):
    module, loader = Module(), DataLoader(uneven(8), 4)
    logger = lightning.pytorch.loggers.MLFlowLogger(tracking_uri=mlflow_keys.address)
    tx.tap(module, "net.head", metrics={"net": lambda module, args, y: y.mean()})
    callbacks = [ExtraContextCallback(by_module=True)]
    options = dict(logger=logger, max_epochs=1, log_every_n_steps=1, accelerator="cpu", **QUIET)
    trainer = lightning.Trainer(callbacks=callbacks, **options)
    trainer.fit(module, loader, loader)
    assert {"val_loss", "val_losses/l1", "losses/l1", "net/all", "net/size"} <= mlflow_keys()
    assert "val_loss/l1" in trainer.callback_metrics


def test_mlflow_gets_the_statistics_that_the_console_and_the_state_do_not(mlflow_keys, capsys):
    net, data = Net(), data_of(uneven(8))
    tx.monitor(net)
    trainer = ExtraContextTrainer(net, arguments(report_to="mlflow"), train_dataset=data)
    trainer.train()
    assert {"loss", "losses/l1", "stats/first/output.grad/rms"} <= mlflow_keys()
    shown = capsys.readouterr().out + json.dumps(trainer.state.log_history)
    assert "loss/l1" in shown and "stats/" not in shown


def test_a_nan_that_another_class_rounds_is_no_clash():
    class Rounding(transformers.Trainer):
        def log(self, logs, *args):
            super().log({key: round(value, 4) for key, value in logs.items()}, *args)

    data = data_of(uneven(8) * math.nan)
    trainer = with_mixin(Rounding)(Net(), arguments(), train_dataset=data)
    trainer.train()
    assert math.isnan(trainer.state.log_history[0]["size"])


def test_gradients_that_keep_overflowing_get_a_warning_and_a_history_resumes(tmp_path):
    class Dead(Module):
        def training_step(self, x):
            return (self.net.first(x) * 0).sqrt().sum()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["history"] = history

    module, history, scaler = Dead(), {}, torch.amp.GradScaler("cpu")
    tx.monitor(module, "net.first")
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    callbacks = [ExtraContextCallback(on_stats=history.__setitem__)]
    options = dict(callbacks=callbacks, logger=False, accelerator="cpu", **QUIET)
    trainer = lightning.Trainer(max_epochs=1, plugins=precision, limit_val_batches=0, **options)
    with pytest.warns(UserWarning, match="overflowed in 20 monitored steps") as caught:
        trainer.fit(module, DataLoader(uneven(25), 1))
    assert sum("finite" in str(warning.message) for warning in caught) == 1
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert len(torch.load(tmp_path / "last.ckpt")["history"]) == 25
