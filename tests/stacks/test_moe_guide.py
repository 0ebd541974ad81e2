"""The functions of docs/mixture-of-experts.md, against loops written without this package."""

import copy
import re

import pytest
import torch
from torch.nn import functional as F

import torchextractx as tx
from tests.helpers.project import ROOT, python_in
from tests.integrations.oracle import chunks, run_example
from tests.models import close, gradients
from tests.stacks.mixtral import RATE, ROUTERS, SGD, mixtral, trained, with_lora

transformers = pytest.importorskip("transformers", minversion="5")

from torchextractx.integrations.transformers import ExtraContextTrainer  # noqa: E402

PAGE = ROOT / "docs/mixture-of-experts.md"


@pytest.fixture
def guide(monkeypatch):
    """The page's globals, from a run in which nothing trains."""
    namespace = {}
    code = re.sub(r"^assert .*", "", python_in(PAGE), flags=re.M)
    with monkeypatch.context() as patch:
        patch.setattr(ExtraContextTrainer, "train", lambda self: None)
        patch.setattr(tx, "tap", lambda *args, **kwargs: torch.enable_grad())
        exec(code, namespace)
    return namespace


def train(model, data, checkpoints=None, **keywords):
    if checkpoints is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    arguments = transformers.TrainingArguments(**SGD)
    trainer = ExtraContextTrainer(model, arguments, train_dataset=data, **keywords)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    trainer.train()
    return trainer.state.log_history[0]


def by_hand(model, data, loss_of, after_step):
    """Runs each sentence alone and unpadded. Returns each layer's counts over both steps."""
    routers, calls = [layer.mlp.gate for layer in model.model.layers], []
    for router in routers:
        router.register_forward_hook(lambda module, args, output: calls.append(output))
    optimizer, total = torch.optim.SGD(model.parameters(), RATE), 0
    for step in chunks(data[:8], 4):
        counts = torch.zeros(2, 4)
        predicted = sum(row["attention_mask"].sum() - 1 for row in step)
        for rows in chunks(step, 2):
            calls.clear()
            loss = 0
            for row in rows:
                ids = row["input_ids"][row["attention_mask"] == 1]
                scores = model(ids[None]).logits[0, :-1]
                loss += F.cross_entropy(scores, ids[1:], reduction="sum") / predicted
            for layer in range(2):
                logits, _, chosen = map(torch.cat, zip(*calls[layer::2], strict=True))
                own = F.one_hot(chosen, 4).sum((0, 1))
                counts[layer] += own
                loss += loss_of(logits, own, counts[layer]) / 2
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(routers, counts)
        total += counts
    return total


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("balance", ["balance", "step_balance"])
def test_the_losses_and_the_load(guide, balance, checkpoints):
    def loss_of(logits, own, so_far):
        counts = own if balance == "balance" else so_far
        crowding = 4 * (counts / counts.sum()) @ logits.softmax(-1).mean(0)
        return crowding + 0.1 * logits.logsumexp(-1).square().mean()

    model, twin, data = mixtral(), mixtral(), guide["data"]
    losses = {"balance": guide[balance], "z": guide["z_loss"]}
    tx.tap(model, ROUTERS, guide["record_load"], losses=losses)
    keywords = {"by_module": True, "on_step": lambda metrics: guide["step_counts"].clear()}
    entry = train(model, data, checkpoints, loss_weights={"z": 0.1}, **keywords)
    counts = by_hand(twin, data, loss_of, lambda *args: None)
    close(trained(model), trained(twin))
    logged = [[entry[f"model.layers.{i}.mlp.gate/load/{e}"] for e in range(4)] for i in range(2)]
    close(torch.tensor(logged), counts / counts.sum(1, keepdim=True))


def test_the_bias_update(guide):
    def update(routers, counts):
        for router, own in zip(routers, counts, strict=True):
            router.e_score_correction_bias += 0.001 * (own.mean() - own).sign()

    model, twin = guide["deepseek"], copy.deepcopy(guide["deepseek"])
    tx.tap(model, ROUTERS, guide["record_load"])
    train(model, guide["data"], on_step=guide["update_biases"])
    by_hand(twin, guide["data"], lambda *args: 0, update)
    close(model.state_dict(), twin.state_dict())
    assert model.model.layers[0].mlp.gate.e_score_correction_bias.any()


FEW = {"num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 1}
FAMILIES = {
    "Mixtral": ("Mixtral", {"num_local_experts": 4}),
    "Qwen3-MoE": ("Qwen3Moe", {"num_experts": 4, "moe_intermediate_size": 8}),
    "OLMoE": ("Olmoe", {"num_experts": 4}),
    "DeepSeek-V3": (None, {}),
    "GPT-OSS": ("GptOss", {"num_local_experts": 4, "head_dim": 8}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_paths_of_the_routers(guide, family):
    (path,) = re.findall(rf"^\| {family} \| `(.*?)`", PAGE.read_text(), re.M)
    (name, sizes), model = FAMILIES[family], guide["deepseek"]
    if name is not None:
        config = getattr(transformers, f"{name}Config")(**guide["sizes"], **sizes, **FEW)
        model = with_lora(getattr(transformers, f"{name}ForCausalLM")(config))
    batch = transformers.default_data_collator(guide["data"][:3])
    tx.tap(model, path, metrics={"n": lambda router, _, out: guide["real_tokens"](router, out)[1]})
    with tx.ExtraContext(model) as ctx:
        ctx["batch"] = batch
        model(**batch)
        found = [(len(n), n.sum().item()) for n in ctx.get_metrics(by_module=True).values()]
    assert found == [(4, 2 * batch["attention_mask"].sum().item())] * 2


def test_the_example(capsys):
    run_example("fine_tune_moe.py")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert len(losses) == 8 and losses[3] < losses[0] / 2 and losses[7] < losses[4] / 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_step_balance_with_a_second_forward_is_the_same_under_checkpoints(guide, reentrant):
    twin, batches = mixtral().train(), torch.randint(16, (2, 2, 6))
    model = copy.deepcopy(twin)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for net in (twin, model):
        tx.tap(net, "*.mlp.gate", losses={"balance": guide["step_balance"]})
        with tx.ExtraContext(net) as ctx:
            ctx["batch"] = {"attention_mask": torch.ones(2, 6)}
            main = sum(net(ids, labels=ids, use_cache=False).loss for ids in batches)
            (main + ctx.total_loss()).backward()
    close(gradients(model), gradients(twin))
