import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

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
    launched,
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
from tests.models import WIDTH, Layer, Stack, close
from torchextractx import backward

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
    ours = ("by_module", "ignore", "on_step", "on_stats", "per_token")
    keywords = {name: options.pop(name) for name in ours if name in options}
    keywords |= {"train_dataset": data, "eval_dataset": held_out, "loss_weights": weights}
    trainer = cls(
        model, transformers.Seq2SeqTrainingArguments(**{**defaults, **options}), **keywords
    )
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
    model.config = transformers.PretrainedConfig()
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
    """The first label is never predicted, and transformers 4 would count it all the same."""
    rows = torch.randint(3, 11, (14, 5))
    return [{"input_ids": ids, "labels": F.pad(ids[1:], (1, 0), value=-100)} for ids in rows]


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

    with pytest.raises(RuntimeError, match=r"'aux' train nothing.*accelerator.backward"):
        trainer_for(Model(), cls=Bypassing).train()


def test_a_loss_that_counts_twice_is_reported():
    class Adding(ExtraContextTrainer):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model, *args, **kwargs) + tx.get_context(model).total_loss()

    with pytest.raises(RuntimeError, match=r"'aux'.*counts twice"):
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
    with launched(rank):
        trainer = trainer_for(model, schedule, data=data, output_dir=folder, ddp_backend="gloo")
        trainer.train()
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
        metrics = trainer.evaluate(data)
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
    expected = varied_metrics([batch["x"] for batch in batches(held_out)], by_rows=True)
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
    entry, final = entries(trainer, "loss/aux").values()
    check_entry(entry, means(joined(seen[3:5])))
    check_entry(final, means(seen[5]))


def test_only_logging_steps_and_the_end_wait_for_the_device():
    trainer = trainer_for(Model(depth=1, layer=Varied), num_train_epochs=3, logging_steps=8)
    with HostReads(lambda: trainer.state.global_step) as reads:
        trainer.train()
    assert reads.times == {8, 9}


@pytest.mark.parametrize(("run", "key"), [("train", "loss"), ("evaluate", "eval_loss")])
def test_a_name_that_the_trainer_logs_is_refused(run, key):
    model = Model()
    tx.tap(model, Layer, metrics={"loss": lambda *call: 1.0})
    with pytest.raises(ValueError, match=f"'loss' would be logged as '{key}'"):
        getattr(trainer_for(model, eval_dataset=DATA), run)()


def test_by_module():
    model = Model()
    model.register_forward_hook(lambda module, *call: tx.add_metric(module, "top", 2.0))
    trainer = trainer_for(model, by_module=True, learning_rate=0.0)
    trainer.train()
    expected = {"top": 2, **by_layer(model.net, [batch["x"] for batch in batches(DATA)])}
    check_entry(entries(trainer)[3], expected)
    check_entry(trainer.evaluate(DATA), expected, "eval_")


def test_ignore_follows_the_step_and_skips_the_work():
    def costly(*call):
        calls.append(trainer.state.global_step)
        return 1.0

    model, calls = Model(), []
    tx.tap(model, "net", metrics={"costly": costly})
    trainer = trainer_for(model, ignore=lambda step: () if step == 1 else "*/costly")
    trainer.args.logging_steps = 1
    trainer.train()
    assert "eval_costly" not in trainer.evaluate(DATA)
    assert calls == [1] * 3 and list(entries(trainer, "costly")) == [2]


def test_on_step_follows_each_optimizer_step():
    model, steps = Model(), []
    twin = copy.deepcopy(model)
    check_train(model, on_step=lambda metrics: steps.append((metrics, copy.deepcopy(model.net))))
    check_steps(steps, twin, WINDOWS, lambda batch: batch["x"])


def test_modules_find_the_batch():
    def note(module, args, output):
        batch = tx.get_context(module)["batch"]
        seen.append({"x": batch["x"], "labels": batch["labels"]})

    model, seen = Model(), []
    model.config = transformers.PretrainedConfig()
    tx.tap(model, "net", note)
    trainer = trainer_for(model, label_smoothing_factor=0.2)  # which pops the labels
    trainer.train()
    trainer.evaluate(DATA)
    close(seen, batches(DATA) * 2)


@pytest.mark.needs_torch(2, 11)
def test_a_compiled_model_finds_each_batch_in_one_graph(backend):
    def labels(module, args, output):
        return tx.get_context(module)["batch"]["labels"].sum()

    model = Model()
    tx.tap(model, "net.layers.0", metrics={"labels": labels})
    model.compile(backend=backend, fullgraph=True)
    trainer = check_train(model, by_module=True, ignore=lambda step: "output/*")
    check_entry(entries(trainer)[3], {"labels": sum(row["labels"] for row in DATA) / 7})
    assert len(backend.graphs) == 1


class Taught(Model):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Identity()

    def forward(self, x, labels=None):
        with torch.no_grad():
            self.net(5 * x)
            tx.add_loss(self.teacher, "idle", x.new_tensor(100.0))
            tx.add_metric(self.teacher, "alone", 3.0)
        return super().forward(x, labels)


def test_a_pass_with_gradients_off_stays_out():
    entry = entries(check_train(Taught(), by_module=True))[3]
    assert entry["alone"] == 3 and not any("idle" in key for key in entry)


def test_a_metric_from_backward_is_logged():
    def record(gradient):
        tx.add_metric(model, "norm", gradient.norm())

    model = Model()
    twin = copy.deepcopy(model)
    model.net.layers[0].critic.bias.register_hook(record)
    trainer = trainer_for(model, max_steps=1, gradient_accumulation_steps=1, logging_steps=1)
    trainer.train()
    main, aux, _ = twin.terms(WINDOWS[0][0])
    (main + WEIGHTS["aux"] * aux).backward()
    check_entry(entries(trainer)[1], {"norm": twin.net.layers[0].critic.bias.grad.norm().item()})


def test_a_run_shorter_than_the_logging_interval_is_logged_at_its_end():
    model = Model()
    twin = copy.deepcopy(model)
    trainer = trainer_for(model, logging_steps=100)
    result = trainer.train()
    check_entry(trainer.state.log_history[-1], means(joined(by_hand(twin, WINDOWS, twin.terms))))
    assert result.metrics["epoch"] == 1
    trainer.log(result.metrics)
    assert "loss/aux" not in trainer.state.log_history[-1]


class Late(transformers.Trainer):
    """Changes each entry after the mixin has seen it."""

    def log(self, logs, *args):
        super().log(self.change(logs), *args)


@pytest.mark.parametrize("run", ["train", "evaluate"])
def test_a_name_that_the_trainer_adds_later_is_refused(run):
    trainer = trainer_for(Model(), cls=type("Mixed", (ExtraContextTrainerMixin, Late), {}))
    trainer.eval_dataset = DATA
    trainer.change = lambda logs: {key: round(value, 4) for key, value in logs.items()}
    getattr(trainer, run)()
    trainer.change = lambda logs: {**logs, "size": -1.0, "eval_size": -1.0}
    with pytest.raises(ValueError, match=r"logged as '(eval_)?size'"):
        getattr(trainer, run)()


def test_a_name_in_another_entry_is_refused():
    class Chatty(ExtraContextTrainer):
        def training_step(self, *args, **kwargs):
            if self.state.global_step == 2:
                self.log({"size": -1.0})
            return super().training_step(*args, **kwargs)

    with pytest.raises(ValueError, match="logged as 'size'"):
        trainer_for(Model(), cls=Chatty, logging_steps=2).train()


# By the token


def padded_sentences():
    ids = torch.randint(3, 11, (8, 6), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([6, 2, 3, 6, 5, 2, 2, 4])
    labels = ids.masked_fill(torch.arange(6) >= lengths[:, None], -100)
    labels[:, 0] = -100
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def mean_over_labels(output, labels):
    return 1000 * output[:, :-1][labels[:, 1:] != -100].abs().mean()


def check_per_token(rows, accumulation, **options):
    def loss(module, args, output):
        return mean_over_labels(output, tx.get_context(module)["batch"]["labels"])

    model, data, found = language_model(), padded_sentences(), []
    twin, whole = copy.deepcopy(model), transformers.default_data_collator(data)
    tx.tap(model, "*.1.mlp", losses={"aux": loss})
    options |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    trainer = trainer_for(model, data=data, per_token=True, logging_steps=1, **options)
    before = trainer_for(copy.deepcopy(model), per_token=True, **options).evaluate(data)
    trainer.train()
    twin.model.layers[1].mlp.register_forward_hook(lambda module, args, out: found.append(out))
    main = twin(**whole).loss
    aux = mean_over_labels(found[0], whole["labels"])
    by_hand(twin, [[None]], lambda *args: (main, aux, aux))
    check_parameters(model, twin)
    check_entry(entries(trainer)[1], {"loss/aux": aux.item()})
    check_entry(before, {"loss/aux": aux.item()}, "eval_")


def test_per_token_counts_the_labels_as_the_trainer_does():
    def record(module, args, kwargs, output):
        tokens = tx.get_context(module)["batch"]["labels"].ne(-100).sum()
        shifted = kwargs["num_items_in_batch"] == 30 - 8  # a causal model predicts no first token
        shares.append((tokens - 2 * shifted) / kwargs["num_items_in_batch"])
        scales.append(torch.ones((), requires_grad=True))
        tx.add_loss(module, "aux", scales[-1])

    model, data, shares, scales = language_model(), padded_sentences(), [], []
    for row in data:
        row["labels"][0] = 3
    tx.tap(model, "", record, with_kwargs=True)
    trainer_for(model, None, data=data, per_token=True, gradient_accumulation_steps=4).train()
    close([scale.grad for scale in scales], shares)


@pytest.mark.parametrize(("rows", "accumulation"), [(8, 1), (2, 4), (3, 3)])
def test_per_token_does_not_depend_on_the_split(rows, accumulation):
    check_per_token(rows, accumulation)


def per_token_on_two_ranks(rank, folder):
    steps = []
    with launched(rank):
        check_per_token(2, 2, output_dir=folder, ddp_backend="gloo")
        model = Model()
        twin = copy.deepcopy(model)
        trainer = trainer_for(
            model,
            data=dataset(28),
            output_dir=folder,
            ddp_backend="gloo",
            on_step=lambda metrics: steps.append((metrics, copy.deepcopy(model.net))),
        )
        trainer.train()
    check_steps(steps, twin, chunks(batches(dataset(28)), 6), lambda batch: batch["x"])


def test_per_token_and_on_step_cover_all_ranks(ranks, tmp_path):
    ranks(per_token_on_two_ranks, str(tmp_path))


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
    with pytest.raises(TypeError, match="on_step must be a function"):
        trainer_for(Model(), on_step=True)
    with pytest.raises(ValueError, match="ignore='size' can match nothing"):
        trainer_for(Model(), ignore="size")
    with pytest.raises(TypeError, match="no transformers Trainer"):
        ExtraContextTrainerMixin()


def test_the_example(capsys):
    run_example("transformers_trainer.py")
    output = capsys.readouterr().out
    assert "eval_loss/activity" in output and "eval_active" in output


@pytest.mark.parametrize("scaled", [False, True])
def test_a_monitor(scaled):
    model, history = Model(), {}
    expected = stats_by_hand(copy.deepcopy(model), WINDOWS)
    tx.monitor(model, MONITORED)
    options = {"ignore": lambda step: "stats/*" if step == 1 else (), "logging_steps": 1}
    trainer = trainer_for(model, on_stats=history.__setitem__, **options)
    if scaled:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 256, growth_interval=1)
    told = logger_of(trainer)
    trainer.train()
    assert not logged_stats(trainer.evaluate(DATA)) and list(history) == [0, 2]
    for step, stats in history.items():
        check_rows(stats, expected[step])
    logged = [logged_stats(entry) for entry in told[:3]]
    assert logged == [stats_to_log(history[0]), {}, stats_to_log(history[2])]


def test_a_metric_may_have_a_name_like_those_of_the_statistics():
    model = Model()
    tx.tap(model, "net", metrics={"stats/own": lambda *_: 2.0})
    trainer = trainer_for(model, logging_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["stats/own"] == 2


def logger_of(trainer):
    """The entries that a logger gets."""
    callback, entries = transformers.TrainerCallback(), []
    callback.on_log = lambda *args, logs, **kwargs: entries.append(dict(logs))
    trainer.add_callback(callback)
    return entries


def monitored_on_two_ranks(rank, folder):
    """Only rank 1 has a monitor, so rank 0 has to learn that there are statistics to pool."""
    data, model = dataset(8), Model()
    data[7]["x"] = torch.full((WIDTH,), torch.nan)  # in the second step of rank 1
    first = model.net.layers[0].mix(torch.stack([row["x"] for row in data[2:4]]))
    if rank == 1:
        tx.monitor(model, "*.0.mix")
    options = {"gradient_accumulation_steps": 1, "logging_steps": 1, "ddp_backend": "gloo"}
    with launched(rank), pytest.warns(UserWarning, match=r"Step 1 .*0.mix/output', on rank 1"):
        trainer = trainer_for(model, data=data, output_dir=folder, **options)
        told = logger_of(trainer)
        trainer.train()
    logged = told[0]["stats/net.layers.0.mix/output/absmax"]
    assert logged == pytest.approx(first.abs().max().item())


def test_statistics_cover_all_ranks(ranks, tmp_path):
    ranks(monitored_on_two_ranks, str(tmp_path))


def test_grad_stats_under_a_name_of_its_own():
    model = Model()
    backward.extend(model.net.layers[0].critic)
    try:
        with backward.extensions(backward.GradStats("pull")):
            trainer = trainer_for(model, max_grad_norm=1)
            trainer.train()
    finally:
        backward.CTX.remove_hooks()
    assert {"pull", "grad_norm"} <= set(trainer.state.log_history[0])


@pytest.mark.parametrize("key", ["eval_loss/aux", "loss/aux"])
def test_the_best_model_has_the_lowest_recorded_loss(key):
    options = {"eval_dataset": DATA, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    with pytest.warns(UserWarning, match="greater_is_better=False"):
        trainer = trainer_for(Model(), metric_for_best_model=key, **options)
    trainer.train()
    seen = [entry["eval_loss/aux"] for entry in entries(trainer, "eval_loss/aux").values()]
    assert trainer.state.best_metric == min(seen) < max(seen)


@pytest.mark.parametrize(
    ("key", "weights"), [("eval_size", WEIGHTS), ("eval_loss/aux", {"aux": -1.0})]
)
def test_a_metric_or_a_bonus_is_still_maximised(key, weights):
    assert trainer_for(Model(), weights, metric_for_best_model=key).args.greater_is_better


def test_a_trainer_that_does_not_divide_for_accumulation_is_noticed():
    class Summing(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            loss = model(**inputs)["loss"]
            self.accelerator.backward(loss)
            return loss.detach() / self.args.gradient_accumulation_steps

    class Ours(ExtraContextTrainerMixin, Summing):
        pass

    model = Model()
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="not divided for gradient accumulation"):
        trainer_for(model, {"aux": 0.5}, Ours, max_steps=1).train()
    with tx.inject_losses(model, {"aux": 0.5}, scale=1):  # as the error advises
        trainer_for(model, None, Ours, max_steps=1).train()
    for rows in WINDOWS[0]:
        loss, aux, _ = twin.terms(rows)
        (loss + 0.5 * aux).backward()
    torch.optim.SGD(twin.parameters(), RATE).step()
    check_parameters(model, twin)
