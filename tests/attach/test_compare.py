"""`compare` is silent about rounding, and names the module whose own code differs."""

import copy
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from tests.models import WIDTH, Script, Stack, batch, close, gradients, is_unbound
from torchextractx._compare import verdict

pytestmark = pytest.mark.needs_torch(2, 11)


def net():
    block = [nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH), nn.LayerNorm(WIDTH)]
    return nn.Sequential(nn.Sequential(*block), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2))


def on(x):
    return lambda model: model(x.to(next(model.parameters())))


def blamed(report):
    return {row.module for row in report.differences}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_rounding_is_no_difference(dtype):
    model = net()
    report = tx.compare(model, copy.deepcopy(model).to(dtype), on(batch(32)))
    assert (report.first, report.unmatched) == (None, []) and "agree" in repr(report)
    assert {"0.1/input", "0.1/output.grad", "2/weight.grad"} <= {row.key for row in report.rows}


def test_a_long_sum_in_a_narrow_dtype_is_rounding_too():
    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.LayerNorm(64))
    tx.compare(model, copy.deepcopy(model).bfloat16(), on(batch(2048))).assert_close()
    model, ids = nn.Sequential(nn.Embedding(4, 8)), torch.randint(4, (256, 256))
    tx.compare(model, copy.deepcopy(model).bfloat16(), lambda m: m(ids)).assert_close()


FAULTS = {
    "0.3/output": lambda model: setattr(model[0][3], "eps", 1e-3),
    "0.1/output": lambda model: setattr(model[0][1], "approximate", "tanh"),
    "0.1/input.grad": lambda model: model[0].__setitem__(
        1, Script(lambda self, x: x + (nn.functional.gelu(x) - x).detach())
    ),
    "2/bias.grad": lambda model: model[2].bias.requires_grad_(False),
    "0.2/weight.grad": lambda model: model[0][2].weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("key", FAULTS)
def test_a_fault_is_blamed_on_its_module_alone(key):
    model = net()
    FAULTS[key](other := copy.deepcopy(model))
    report = tx.compare(model, other, on(batch(32)))
    assert report.first.key == key and blamed(report) == {key.partition("/")[0]}
    with pytest.raises(AssertionError, match="backward" if "grad" in key else "forward"):
        report.assert_close()
    assert pickle.loads(pickle.dumps(report)).table() == report.table()
    pytest.importorskip("matplotlib")
    report.plot().savefig(io.BytesIO())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_that_hands_an_argument_on(reentrant):
    class Inner(nn.Linear):
        def forward(self, x, bias):
            return super().forward(x) + bias, bias

    class Outer(nn.Sequential):
        def forward(self, x, bias):
            return self[0](x, bias)

    def step(model, run=lambda model, *args: model(*args)):
        return run(model, x, 2 * x)[0]

    model, x = Outer(Inner(WIDTH, WIDTH)), batch(requires_grad=True)
    again = lambda m: step(m, lambda *args: checkpoint(*args, use_reentrant=reentrant))  # noqa: E731
    report = tx.compare(model, model, step, again)
    assert (report.first, report.unmatched) == (None, [])


def test_other_random_numbers_are_marked_from_either_side():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout())
    other = copy.deepcopy(model).eval()
    assert tx.compare(model, copy.deepcopy(model), on(batch())).first is None
    for pair in [(model, other), (other, model)]:
        report = tx.compare(*pair, on(batch()))
        assert blamed(report) == {"1"} and "random" in report.first.note


def test_recorded_losses_may_join_the_step_or_not():
    model, x = Stack(), batch()
    other = copy.deepcopy(model)
    other.layers[1].critic.bias.data += 1
    for step in (lambda m: m(x), lambda m: m(x).sum() + tx.get_context(m).total_loss()):
        assert blamed(tx.compare(model, other, step)) == {"layers.1.critic"}


def updating(model):
    model[2].weight.data += 1
    return model(batch())


def failing(model):
    model(batch())
    raise ZeroDivisionError("in the step")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": lambda m: None}, "must return tensors"),
        ({"step": lambda m: batch()}, "no chosen module ran"),
        ({"step": updating}, "must not change the weights"),
        ({"other_step": updating}, "must not change the weights"),
        ({"other_step": failing}, "in the step"),
        ({"step": 3}, "takes functions"),
        ({"rename": lambda path: path and f"x.{path}"}, "same path in both"),
        ({"rename": lambda path: path[:1]}, "maps two paths to '0'"),
        ({"eps": -1}, "between 0 and 1"),
    ],
)
def test_an_error_names_its_cause_and_leaves_both_models_as_they_were(options, message):
    model, step = net(), on(batch())
    step(model).sum().backward()
    before = copy.deepcopy((model.state_dict(), gradients(model), torch.get_rng_state()))
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        tx.compare(model, model, **{"step": step} | options)
    close((model.state_dict(), gradients(model), torch.get_rng_state()), before, rtol=0, atol=0)
    assert is_unbound(model) and not tx.taps(model)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(verdict, "TORCH_VERSION", (2, 4))
    with pytest.raises(RuntimeError, match=r"needs torch 2\.11"):
        tx.compare(net(), net(), on(batch()))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    times = iter(range(0, 1000, 2))
    monkeypatch.setattr(verdict, "time", type("Clock", (), {"monotonic": times.__next__}))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    tx.compare(model := net(), model, on(batch()))
    assert ("recording the other model" in capsys.readouterr().err) == is_terminal
