"""TRL's trainers, against the same trainer with the z-loss added to its loss by hand."""

import functools

import pytest

import torchextractx as tx
from tests.helpers.observed import check_row
from tests.models import close
from tests.stacks.mixtral import (
    ROUTERS,
    SGD,
    WEIGHT,
    hook_routers,
    mixtral,
    tap_routers,
    text,
    tokenizer,
    trained,
    with_lora,
    with_mixin,
    z_loss,
)
from torchextractx._torch.checkpoints import recomputed_by

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ROWS = {
    "SFT": [{"text": text(row, 3 + row % 3)} for row in range(8)],
    "DPO": [
        {"prompt": text(row), "chosen": text(row + 9), "rejected": text(row + 20, 2)}
        for row in range(8)
    ],
    "GRPO": [{"prompt": text(row)} for row in range(8)],
}


def reward(completion_ids, **columns):
    return [sum(ids) / 50 for ids in completion_ids]


def trainer_for(method, model, cls, checkpoints=None, **keywords):
    options = {**SGD, "gradient_checkpointing": checkpoints is not None}
    if checkpoints is not None:
        options["gradient_checkpointing_kwargs"] = {"use_reentrant": checkpoints == "reentrant"}
    if method == "GRPO":  # `beta` asks for a reference pass
        options |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
        keywords["reward_funcs"] = reward
    if method != "SFT" and not hasattr(model, "peft_config"):  # the reference is loaded from there
        mixtral().save_pretrained("reference")
        model.config._name_or_path = "reference"
    return cls(
        model,
        args=getattr(trl, f"{method}Config")(**options),
        train_dataset=datasets.Dataset.from_list(ROWS[method]),
        processing_class=tokenizer(),
        **keywords,
    )


@functools.cache
def by_hand(method, lora, weight=WEIGHT):
    """The trained parameters, and the mean z-loss of a batch."""
    model = with_lora(mixtral()) if lora else mixtral()
    terms, seen = hook_routers(model), []

    class ByHand(getattr(trl, f"{method}Trainer")):
        def compute_loss(self, *args, **kwargs):
            terms.clear()
            loss = super().compute_loss(*args, **kwargs)
            seen.append(sum(terms).item())
            # `Trainer` divides only DPO's loss for accumulation. The others do so themselves.
            return loss + weight * sum(terms) / (1 if method == "DPO" else 2)

    trainer_for(method, model, ByHand).train()
    return trained(model), sum(seen) / len(seen)


each_method = pytest.mark.parametrize("method", ROWS)
each_model = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@each_method
def test_the_twin_depends_on_the_loss(method):
    with pytest.raises(AssertionError):
        close(by_hand(method, True)[0], by_hand(method, True, 0.0)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "non-reentrant"])
@each_model
@each_method
def test_the_mixin(method, lora, checkpoints):
    model = with_lora(mixtral()) if lora else mixtral()
    cls = with_mixin(getattr(trl, f"{method}Trainer"))
    kinds, router = set(), next(m for n, m in model.named_modules() if n.endswith("mlp.gate"))
    router.register_forward_pre_hook(lambda *call: kinds.add(recomputed_by()))
    with tap_routers(model):
        trainer = trainer_for(method, model, cls, checkpoints, loss_weights={"z": WEIGHT})
        trainer.train()
    assert kinds == {None, checkpoints}
    parameters, z = by_hand(method, lora)
    close(trained(model), parameters)
    entry = trainer.state.log_history[0]
    assert (entry["loss/z"], entry["size"]) == pytest.approx((z, z / 2), rel=1e-4)


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "non-reentrant"])
@each_model
@each_method
def test_inject_losses(method, lora, checkpoints):
    model = mixtral()
    tx.tap(model, ROUTERS, losses={"z": z_loss})
    tx.inject_losses(model.model, {"z": WEIGHT}, scale=1 / 2)
    model = with_lora(model) if lora else model
    trainer_for(method, model, getattr(trl, f"{method}Trainer"), checkpoints).train()
    close(trained(model), by_hand(method, lora)[0])


def test_the_batch_of_grpo_is_its_rollouts():
    def note(module, args, output):
        if output[0].requires_grad:
            seen.append(tx.get_context(module)["batch"]["completion_ids"].shape[0])

    model, seen = with_lora(mixtral()), []
    tx.tap(model, "*.0.mlp.gate", note)
    trainer_for("GRPO", model, with_mixin(trl.GRPOTrainer)).train()
    assert seen == [2] * 4


def test_evaluation_leaves_the_rollouts_out():
    model = with_lora(mixtral())
    tx.tap(model, "*.0.mlp.gate", losses={"calls": lambda m, args, out: out[0].new_ones(())})
    trainer = trainer_for("GRPO", model, with_mixin(trl.GRPOTrainer))
    assert trainer.evaluate(trainer.train_dataset)["eval_loss/calls"] == 1


@pytest.mark.parametrize("run", ["train", "evaluate"])
def test_a_name_that_trl_logs_is_refused(run):
    model = mixtral()
    tx.tap(model, "*.mlp.gate", metrics={"entropy": lambda *call: 7.0})
    trainer = trainer_for("SFT", model, with_mixin(trl.SFTTrainer))
    with pytest.raises(ValueError, match=r"logged as '(eval_)?entropy'"):
        trainer.train() if run == "train" else trainer.evaluate(trainer.train_dataset)


def test_per_token_needs_labels():
    trainer = trainer_for("DPO", with_lora(mixtral()), with_mixin(trl.DPOTrainer), per_token=True)
    with pytest.raises(ValueError, match=r"per_token=True.*DPOTrainer have none"):
        trainer.train()


def test_online_dpo_does_not_divide_for_accumulation_and_neither_do_we(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    online = pytest.importorskip("trl.experimental.online_dpo")

    def train(model, cls, add=None, **keywords):
        options = {**SGD, "gradient_checkpointing": False, "max_new_tokens": 3, "max_length": 32}
        trainer = cls(
            model,
            ref_model=mixtral(),
            reward_funcs=lambda completions, **columns: [float(len(c)) for c in completions],
            args=online.OnlineDPOConfig(**options),
            train_dataset=datasets.Dataset.from_list(ROWS["GRPO"]),
            processing_class=tokenizer(),
            **keywords,
        )
        if add is not None:
            backward = trainer.accelerator.backward
            trainer.accelerator.backward = lambda loss, **more: backward(loss + add(), **more)
        trainer.train()
        return trained(model)

    def weighted():
        total = sum(term for term in terms if term.requires_grad)
        terms.clear()
        return WEIGHT * total

    model, twin = mixtral(), mixtral()
    terms = hook_routers(twin)
    tap_routers(model)
    found = train(model, with_mixin(online.OnlineDPOTrainer), loss_weights={"z": WEIGHT})
    close(found, train(twin, online.OnlineDPOTrainer, weighted))


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_reference_passes_and_rollouts_are_in_no_figure(method):
    model, passes, steps = with_lora(mixtral()), [], {}
    base = getattr(trl, f"{method}Trainer")

    class Noting(with_mixin(base)):
        def compute_loss(self, *args, **kwargs):
            """Its first forward is the policy's."""
            outputs.clear()
            result = super().compute_loss(*args, **kwargs)
            passes.append(outputs[0])
            return result

    path, module = next(pair for pair in model.named_modules() if pair[0].endswith("model.norm"))
    outputs = []
    module.register_forward_hook(lambda module, args, y: outputs.append(y.detach()))
    count = {"elements": lambda module, args, y: y.numel()}
    tx.tap(model, path, metrics=count, op={"elements": "sum"})
    tx.monitor(model, path)
    trainer = trainer_for(method, model, Noting, on_stats=steps.__setitem__)
    trainer.train()
    check_row(steps[0][f"{path}/output"], *passes[:2])
    assert trainer.state.log_history[0]["elements"] == sum(y.numel() for y in passes)
    passes.clear()
    found = trainer.evaluate(trainer.train_dataset)
    assert found["eval_elements"] == sum(y.numel() for y in passes) > 0
