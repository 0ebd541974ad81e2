"""Each recorded loss trains exactly once, or the user is told."""

import pytest
import torch
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.helpers.accounting import Gate, check_gan, check_random_passes, check_report
from tests.models import Script, Stack, batch, close, gradients, plain, with_twin

each_checkpoint = pytest.mark.parametrize("reentrant", [None, False, True])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("seed", range(30))
def test_random_passes_pauses_pops_and_backwards_match_the_twin(seed):
    check_random_passes(seed)


@each_checkpoint
def test_a_gan_trains_each_network_on_its_own_regulariser(reentrant):
    check_gan(reentrant)


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("passes", [1, 100])  # enough to be folded
def test_a_pass_without_gradients_stays_out_of_a_loss_that_has_others(op, passes):
    model, x = nn.ModuleList([nn.Identity(), nn.Identity()]), tensor(2.0, requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        with torch.no_grad():
            for value in [-50.0, 50.0] * passes:
                for module in model:
                    tx.add_loss(module, "z", tensor(value), op)
        evaluation = {"sum": 0, "mean": 0, "max": 50, "min": -50}[op]
        assert ctx.total_loss() == evaluation
        tx.add_loss(model[0], "z", 3 * x, op)
        assert plain(ctx.get_losses(by_module=True)) == {"0/z": 6, "1/z": evaluation}
        assert len(ctx.losses["z"]) == 4 * passes + 1
        ctx.total_loss().backward()
    assert x.grad == 3


def test_a_frozen_term_from_a_pass_with_gradients_counts():
    with tx.ExtraContext(nn.Identity()) as ctx:
        ctx.add_loss("z", tensor(1.0), "mean")
        ctx.add_loss("z", tensor(3.0, requires_grad=True), "mean")
        assert ctx.total_loss() == 2


def test_popped_losses_stay_for_the_log_and_fold():
    model = Gate()
    with tx.ExtraContext(model) as ctx:
        for _ in range(300):
            model(tensor(0.0))
            ctx.pop_loss().backward()
        assert (ctx.total_loss(), ctx.pop_loss(), ctx.get_losses()["open"]) == (0, 0, 300)
        assert not ctx.get_losses()["open"].requires_grad and " 300 " in ctx.summary()
        assert (
            len(ctx.losses["open"]) == 300 > 2 * len(ctx._collector.named_entries("loss")["open"])
        )
    assert model.gate.grad == 300


def test_within_follows_a_shared_module_and_refuses_a_stranger():
    shared = Gate()
    model = nn.ModuleDict({"a": nn.Sequential(shared), "ab": Gate(), "b": nn.Sequential(shared)})
    with tx.ExtraContext(model) as ctx:
        for part in model.values():
            part(tensor(0.0))
        with pytest.raises(ValueError, match="no part of this context's model"):
            ctx.pop_loss(within=Gate())
        assert [ctx.pop_loss(within=model[key]) for key in ("b", "a", "ab")] == [2, 0, 1]


def test_a_failed_pop_loses_nothing():
    with tx.ExtraContext(nn.Identity()) as ctx:
        ctx.add_loss("z", torch.ones(2, requires_grad=True))
        with pytest.raises(ValueError, match="needs scalars"):
            ctx.pop_loss()
        assert ctx.get_losses()["z"].requires_grad


@pytest.mark.parametrize(
    ("script", "warns"),
    [
        ("read forward", True),
        ("forward read forward", True),
        ("forward read clear forward", True),
        ("forward clear", True),
        ("forward pop_other", True),
        ("forward clear forward read", False),
        ("forward read clear", False),
        ("forward pop forward pop", False),
    ],
)
def test_a_loss_that_no_read_covered_is_named(script, warns, recwarn):
    model = nn.ModuleList([Gate(), nn.Identity()])
    with tx.ExtraContext(model) as ctx:
        actions = {"read": ctx.total_loss, "clear": ctx.clear, "pop": ctx.pop_loss}
        actions["forward"] = lambda: model[0](tensor(0.0))
        actions["pop_other"] = lambda: ctx.pop_loss(within=model[1])
        for word in script.split():
            actions[word]()
    assert ["'open' were recorded but never read" in str(w.message) for w in recwarn] == [
        True
    ] * warns


READS = {
    "total": lambda ctx: ctx.total_loss({"open": 0.5}),
    "get": lambda ctx: ctx.get_losses()["open"],
    "by module": lambda ctx: ctx.get_losses(by_module=True)["open"],
    "raw": lambda ctx: sum(ctx.losses["open"]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_training_on_old_terms_again_names_pop_loss(read):
    model = Gate()
    with tx.ExtraContext(model) as ctx:
        model(tensor(0.0))
        read(ctx).backward()
        model(tensor(0.0))
        with pytest.raises(RuntimeError, match=r"'open' are trained again.*pop_loss"):
            read(ctx).backward()


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_both_reads_may_come_before_the_first_backward(read):
    model, totals = Gate(), []
    with tx.ExtraContext(model) as ctx:
        for _ in range(2):
            model(tensor(0.0))
            totals.append(read(ctx))
    totals[0].backward()
    with pytest.raises(RuntimeError, match="pop_loss"):
        totals[1].backward()


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_logging_and_retained_graphs_stay_silent(read):
    model = Gate()
    with tx.ExtraContext(model) as ctx:
        for _ in range(2):
            model(tensor(0.0))
            read(ctx).item()
        for _ in range(2):
            read(ctx).backward(retain_graph=True)
        model(tensor(0.0))
        read(ctx).item()
        model.zero_grad()
        ctx.losses["open"][-1].backward()
    assert model.gate.grad == 1


def test_a_weight_of_zero_keeps_the_graph_and_does_not_count_as_training():
    model = Gate()
    with tx.ExtraContext(model) as ctx:
        for weight in (0, 1):
            model(tensor(0.0))
            ctx.total_loss({"open": weight}).backward()
            assert model.gate.grad == 2 * weight


def test_a_weight_for_an_injected_loss_must_go_to_the_injection():
    model = Gate()
    with tx.inject_losses(model), tx.ExtraContext(model) as ctx:
        model(tensor(0.0)).backward()
        with pytest.raises(ValueError, match=r"'open' has no effect.*inject_losses"):
            ctx.total_loss({"open": 5})


def test_a_weight_whose_loss_is_absent_for_a_reason_is_no_stray():
    model = Gate()
    with tx.ExtraContext(model, ignore="loss/open") as ctx:
        assert model(tensor(0.0)) + ctx.total_loss({"open": 2}) == 0
    with tx.ExtraContext(model) as ctx, ctx.paused():
        assert model(tensor(0.0)) + ctx.total_loss({"open": 2}) == 0
    for records in (True, False):  # a regulariser that runs only in some steps
        with tx.ExtraContext(model) as ctx:
            assert (model(tensor(0.0)) if records else 0) + ctx.total_loss(
                {"open": 2}
            ) == 2 * records


def test_a_pause_nests_and_keeps_shared_objects():
    def body(self, x):
        ctx = tx.get_context(self)
        ctx.add_metric("n", lambda: calls.append(self) or 1, "sum")
        self.extra_context.add_hook("h", print)
        ctx["k"] += 1

    calls, model = [], nn.ModuleList([Script(body), Script(body)])
    with tx.ExtraContext(model) as ctx:
        ctx["k"] = 0
        with ctx.paused(model[0]):
            with pytest.raises(ZeroDivisionError), ctx.paused():
                [module(0) for module in model]
                ctx.add_metric("step", 1)
                raise ZeroDivisionError
            [module(0) for module in model]
        model[0](0)
        assert plain(ctx.get_metrics(by_module=True)) == {"1/n": 1, "0/n": 1}
        assert (calls, ctx["k"], len(ctx.hooks["h"])) == ([model[1], model[0]], 5, 2)
        with pytest.raises(ValueError, match="no part"), ctx.paused(model[0], nn.Identity()):
            pass
        assert all(tx.get_context(module) is ctx for module in model.modules())


@each_checkpoint
def test_a_paused_module_is_not_injected(reentrant):
    model, twin = with_twin(Stack(reentrant=reentrant))
    tx.inject_losses(model)
    x = batch(requires_grad=True)
    with tx.ExtraContext(model) as ctx:
        with ctx.paused(model.layers[0]):
            y = model(x)
        y.sum().backward()
    y, aux, _ = twin.layers[1].terms(twin.layers[0].terms(x)[0])
    (y.sum() + aux).backward()
    close(gradients(model), gradients(twin))


@pytest.mark.parametrize("reentrant", [None, False])
def test_gradient_report(reentrant):
    check_report(*with_twin(Stack(reentrant=reentrant)))


def test_gradient_report_marks_a_loss_without_a_gradient():
    model = Gate()
    with tx.ExtraContext(model) as ctx:
        loss = -model(tensor(4.0))
        ctx.add_loss("cut", model.gate.detach())
        assert str(ctx.gradient_report(loss)).splitlines() == [
            "name  norm  ratio  cosine",
            "open  1     0.25   -1",
            "cut   0     0      0       <- no gradient",
        ]
        ctx.total_loss()


@pytest.mark.parametrize("cause", ["reentrant", "inject_losses", "sharded", "main loss"])
def test_gradient_report_refuses_what_it_would_get_wrong(cause):
    model, x = Gate(), tensor(1.0, requires_grad=True)
    if cause == "inject_losses":
        tx.inject_losses(model)
    if cause == "sharded":
        model.gate.ds_id = 0  # as ZeRO 3 marks it
    with tx.ExtraContext(model) as ctx:
        loss = checkpoint(model, x, use_reentrant=True) if cause == "reentrant" else model(x)
        with pytest.raises((RuntimeError, ValueError), match=cause):
            ctx.gradient_report(loss.detach() if cause == "main loss" else loss)
        (loss + ctx.total_loss()).backward()
    assert model.gate.grad == 2


def test_repr_counts_without_reading_a_value():
    with tx.ExtraContext(nn.Identity()) as ctx:
        for _ in range(100):
            ctx.add_metric("m", torch.ones((), device="meta"))
        ctx.put("k", 1)
        counts = "losses=0, metrics=100, outputs=0, gradients=0, hooks=0, shared=1"
        assert repr(ctx) == f"<ExtraContext on Identity, open: {counts}>"
    assert "closed" in repr(ctx)
