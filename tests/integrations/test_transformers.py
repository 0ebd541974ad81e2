import copy
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchextractx as tx
from tests.integrations.oracle import (
    RATE,
    WEIGHTS,
    HostReads,
    Varied,
    by_hand,
    check_clean,
    check_entry,
    check_parameters,
    chunks,
    joined,
    means,
    run_example,
    samples,
    schedule,
    tensorboard_scalars,
    varied_metrics,
)
from tests.models import WIDTH, Layer, Stack

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from torchextractx.integrations.transformers import (  # noqa: E402
    ExtraContextTrainer,
    ExtraContextTrainerMixin,
)


def dataset(count, seed=1):
    """Some labels are ignored, so that batches differ in their number of items."""
    labels = [-100 if index % 6 == 1 else index % WIDTH for index in range(count)]
    rows = zip(samples(count, seed), labels, strict=True)
    return [{"x": x, "labels": label} for x, label in rows]


def batches(data):
    return [transformers.default_data_collator(rows) for rows in chunks(data, 2)]


DATA = dataset(14)
WINDOWS = chunks(batches(DATA), 3)  # the last is short


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = Stack(**options)

    def forward(self, x, labels=None):
        logits = self.net(x)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return {**loss, "logits": logits}

    def terms(self, batch, window=None, smoothing=0.0):
        logits, aux, size = self.net.terms(batch["x"])
        return F.cross_entropy(logits, batch["labels"], label_smoothing=smoothing), aux, size


class Counting(Model):
    """Scales its own loss for accumulation, as language models do."""

    def forward(self, x, labels, **kwargs):
        total = F.cross_entropy(self.net(x), labels, reduction="sum")
        return {"loss": total / kwargs["num_items_in_batch"]}

    def terms(self, batch, window):
        logits, aux, size = self.net.terms(batch["x"])
        items = sum((other["labels"] >= 0).sum() for other in window)
        total = F.cross_entropy(logits, batch["labels"], reduction="sum")
        return total / items * len(window), aux, size


def forget_accelerator():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    forget_accelerator()


def trainer_for(model, weights=WEIGHTS, cls=ExtraContextTrainer, data=DATA, **options):
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "logging_steps": 3,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    held_out = options.pop("eval_dataset", None)
    arguments = transformers.Seq2SeqTrainingArguments(**{**defaults, **options})
    trainer = cls(model, arguments, train_dataset=data, eval_dataset=held_out, loss_weights=weights)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def entries(trainer, key="loss"):
    return {entry["step"]: entry for entry in trainer.state.log_history if key in entry}


def check_train(model, weights=WEIGHTS, *, prepare=lambda trainer: None, **options):
    twin = copy.deepcopy(model)
    trainer = trainer_for(model, weights, **options)
    prepare(trainer)
    trainer.train()
    seen = by_hand(twin, WINDOWS, twin.terms, weights)
    check_parameters(model, twin)
    objective = sum(means(window, ["total"])["total"] for window in seen) / len(seen)
    check_entry(entries(trainer)[3], {"loss": objective, **means(joined(seen))})
    return trainer


def evaluated(model, data):
    terms = [[value.item() for value in model.terms(batch)] for batch in batches(data)]
    rows = [dict(zip(["loss", "loss/aux", "size"], row, strict=True)) for row in terms]
    return means(rows, rows[0])


# The objective


@pytest.mark.parametrize("weights", [None, WEIGHTS, schedule])
@pytest.mark.parametrize("cls", [Model, Counting])
def test_accumulation_matches_a_hand_written_loop(cls, weights):
    model = cls()
    trainer = check_train(model, weights)
    assert trainer.model_accepts_loss_kwargs == (cls is Counting)
    check_clean(model)
    assert "backward" not in vars(trainer.accelerator)


def test_label_smoothing():
    model = Model()
    model.config = transformers.PreTrainedConfig()
    twin = copy.deepcopy(model)
    trainer_for(model, label_smoothing_factor=0.2).train()
    by_hand(twin, WINDOWS, lambda batch, window: twin.terms(batch, smoothing=0.2))
    check_parameters(model, twin)


def test_bf16():
    model = Model()
    twin = copy.deepcopy(model)
    trainer = trainer_for(model, bf16=True)
    trainer.train()
    assert trainer.accelerator.native_amp
    by_hand(twin, WINDOWS, torch.autocast("cpu", torch.bfloat16)(twin.terms))
    check_parameters(model, twin, atol=3e-4)


def test_a_grad_scaler():
    def prepare(trainer):  # accelerate makes none on the CPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 256, growth_interval=1)

    assert check_train(Model(), prepare=prepare).accelerator.scaler.get_scale() == 256 * 2**3


@pytest.mark.needs_torch(2, 11)
def test_compiled_once_without_breaks(backend):
    def prepare(trainer):
        plugin = trainer.accelerator.state.dynamo_plugin
        plugin.to_kwargs = lambda: {"backend": backend, "fullgraph": True}

    check_train(Model(), schedule, prepare=prepare, torch_compile_backend="aot_eager")
    assert len(backend.graphs) == 1


def test_resuming_continues_the_schedule():
    first, second = Model(), Model()
    twin = copy.deepcopy(first)
    trainer_for(first, schedule, save_strategy="steps", save_steps=2).train()
    trainer = trainer_for(second, schedule, num_train_epochs=2)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    seen = by_hand(twin, WINDOWS * 2, twin.terms, schedule)
    check_parameters(second, twin)
    check_entry(entries(trainer)[3], means(seen[2]))


def language_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(num_hidden_layers=2, pad_token_id=0, **sizes)
    return transformers.LlamaForCausalLM(config)


def activity(module, args, output):
    return 1000 * output.abs().mean()


def language_terms(model, batch, window):
    found = []
    hooks = [
        layer.mlp.register_forward_hook(lambda *call: found.append(activity(*call)))
        for layer in model.model.layers
    ]
    loss = model(**batch).loss
    for hook in hooks:
        hook.remove()
    return loss, sum(found), loss


def sentences():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 11, (14, 5))]


def test_a_tapped_language_model_with_gradient_checkpointing():
    model, data = language_model(), sentences()
    twin = copy.deepcopy(model)
    with tx.tap(model, "*.mlp", losses={"aux": activity}):
        calls, fields = [], transformers.TrainingArguments.__dataclass_fields__
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *call: calls.append(None))
        name = next(
            f for f in ("activation_checkpointing", "gradient_checkpointing") if f in fields
        )
        trainer = trainer_for(model, data=data, **{name: True})
        trainer.train()
    assert len(calls) == 2 * 7
    seen = by_hand(twin, chunks(batches(data), 3), lambda *args: language_terms(twin, *args))
    check_parameters(model, twin)
    check_entry(entries(trainer)[3], means(joined(seen), ["loss/aux"]))


class Overriding(transformers.Trainer):
    """A step of its own, which goes through each row of the batch alone."""

    def backward(self, loss):
        self.accelerator.backward(loss)

    def training_step(self, model, inputs, num_items_in_batch=None):
        for x in inputs["x"]:
            loss = model(x[None])["logits"].square().mean()
            self.backward(loss)
        return loss.detach()


def test_each_backward_of_a_step_gets_the_losses_since_the_last():
    class Mixed(ExtraContextTrainerMixin, Overriding):
        pass

    def terms(x, window):
        logits, aux, size = twin.net.terms(x[None])
        return logits.square().mean(), aux, size

    model = Model()
    twin = copy.deepcopy(model)
    trainer_for(model, cls=Mixed, gradient_accumulation_steps=1).train()
    by_hand(twin, [batch["x"] for batch in batches(DATA)], terms, divisor=1)
    check_parameters(model, twin)


def test_a_step_that_bypasses_the_accelerator_is_reported():
    class Bypassing(ExtraContextTrainerMixin, Overriding):
        def backward(self, loss):
            loss.backward()

    with pytest.warns(UserWarning, match="'aux' train nothing.*accelerator.backward"):
        trainer_for(Model(), cls=Bypassing).train()


def test_a_loss_that_counts_twice_is_reported():
    class Adding(ExtraContextTrainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model, *args, **kwargs) + tx.get_context(model).total_loss()

    with pytest.warns(UserWarning, match="'aux'.*counts twice"):
        trainer_for(Model(), cls=Adding).train()


def test_data_parallel_is_refused():
    trainer = trainer_for(Model())
    trainer.args._n_gpu = 2
    with pytest.raises(RuntimeError, match=r"'aux'.*DataParallel.*torchrun"):
        trainer.train()


def on_two_ranks(rank, folder, cls):
    model, data = cls(), dataset(28)
    twin = copy.deepcopy(model)
    if rank == 1:
        tx.tap(model, "net", metrics={"lonely": lambda *call: 7})
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launch |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launch.items()}):
        try:
            trainer = trainer_for(model, schedule, data=data, output_dir=folder, ddp_backend="gloo")
            trainer.train()
            assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
            metrics = trainer.evaluate(data)
        finally:
            forget_accelerator()
    seen = by_hand(twin, chunks(batches(data), 6), twin.terms, schedule)
    check_parameters(model, twin)
    check_entry(entries(trainer)[3], {"lonely": 7, **means(joined(seen))})
    aux = [twin.net.terms(batch["x"])[1].item() for batch in batches(data)]
    check_entry(metrics, {"lonely": 7, "loss/aux": sum(aux) / len(aux)}, "eval_")


@pytest.mark.parametrize("cls", [Model, Counting])
def test_ddp(ranks, tmp_path, cls):
    ranks(on_two_ranks, str(tmp_path), cls)


# Logging


def test_loggers_get_each_window_untouched_by_evaluation():
    pytest.importorskip("tensorboard")
    model, held_out = Model(depth=1, layer=Varied), dataset(5, seed=3)
    twin = copy.deepcopy(model)
    options = {"eval_dataset": held_out, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"num_train_epochs": 2, "logging_steps": 2, "report_to": "tensorboard"}
    trainer = trainer_for(model, **options)
    trainer.train()
    seen, events = by_hand(twin, WINDOWS * 2, twin.terms), tensorboard_scalars("out")
    assert list(entries(trainer)) == list(entries(trainer, "loss/aux")) == [2, 4, 6]
    for step, entry in entries(trainer).items():
        inputs = [batch["x"] for batch in joined((WINDOWS * 2)[step - 2 : step])]
        expected = {**means(joined(seen[step - 2 : step])), **varied_metrics(inputs)}
        check_entry(entry, expected)
        check_entry(events[step], expected, "train/")
    expected = varied_metrics([batch["x"] for batch in batches(held_out)])
    for step in range(1, 7):
        check_entry(entries(trainer, "eval_loss")[step], expected, "eval_")
        check_entry(events[step], expected, "eval/")


def test_evaluation_has_its_prefix_and_leaves_its_loss_alone():
    model, other = Model(), dataset(4, seed=3)
    trainer = trainer_for(model)
    metrics = trainer.evaluate({"a": DATA, "b": other})
    check_entry(metrics, evaluated(model, DATA), "eval_a_")
    check_entry(metrics, evaluated(model, other), "eval_b_")
    check_entry(trainer.predict(other).metrics, evaluated(model, other), "test_")
    check_clean(model)


def test_the_mixin_on_seq2seq_leaves_generation_out():
    class Seq2Seq(ExtraContextTrainerMixin, transformers.Seq2SeqTrainer):
        pass

    model, data = language_model(), sentences()[:4]
    aux = [language_terms(model, batch, None)[1].item() for batch in batches(data)]
    with tx.tap(model, "*.mlp", losses={"aux": activity}):
        trainer = trainer_for(model, cls=Seq2Seq, predict_with_generate=True)
        result = trainer.predict(data, max_length=8)
    assert len(result.predictions[0]) >= 8 and "generate" not in vars(model)
    check_entry(result.metrics, {"loss/aux": sum(aux) / 2}, "test_")


def test_a_second_run_and_a_users_own_entries_leave_the_window_right():
    class Chatty(ExtraContextTrainer):
        def training_step(self, *args, **kwargs):
            self.log({"loss": -1.0})
            return super().training_step(*args, **kwargs)

    model = Model()
    twin = copy.deepcopy(model)
    trainer = trainer_for(model, cls=Chatty, logging_steps=2)
    trainer.train()
    trainer.train()
    seen = by_hand(twin, WINDOWS * 2, twin.terms)
    (entry,) = entries(trainer, "loss/aux").values()
    check_entry(entry, means(joined(seen[3:5])))


def test_only_logging_steps_wait_for_the_device():
    trainer = trainer_for(Model(depth=1, layer=Varied), num_train_epochs=3, logging_steps=8)
    with HostReads(lambda: trainer.state.global_step) as reads:
        trainer.train()
    assert reads.times == {8}


@pytest.mark.parametrize(("run", "key"), [("train", "loss"), ("evaluate", "eval_loss")])
def test_a_name_that_the_trainer_logs_is_refused(run, key):
    model = Model()
    tx.tap(model, Layer, metrics={"loss": lambda *call: 1.0})
    with pytest.raises(ValueError, match=f"'loss' would be logged as '{key}'"):
        getattr(trainer_for(model, eval_dataset=DATA), run)()


# Setting up and leaving


def test_a_failure_leaves_nothing_behind():
    model = Model()
    trainer = trainer_for(model, lambda step: None if step else WEIGHTS)
    with pytest.raises(TypeError, match=r"loss_weights\(1\) returned a NoneType"):
        trainer.train()
    check_clean(model)
    assert "backward" not in vars(trainer.accelerator)


def test_bad_arguments():
    with pytest.raises(TypeError, match="loss_weights must be a mapping"):
        trainer_for(Model(), [0.1])
    with pytest.raises(TypeError, match=r"class Late\(ExtraContextTrainerMixin, YourTrainer\)"):
        type("Late", (transformers.Trainer, ExtraContextTrainerMixin), {})
    with pytest.raises(TypeError, match="no transformers Trainer"):
        ExtraContextTrainerMixin()


def test_the_example(capsys):
    run_example("transformers_trainer.py")
    output = capsys.readouterr().out
    assert "eval_loss/activity" in output and "eval_active" in output
