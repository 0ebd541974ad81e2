"""`python -m torchextractx`."""

import pytest
import torch

import torchextractx as tx
from torchextractx import __main__ as command
from torchextractx._recompute import slots
from torchextractx._store import gradients

pytestmark = pytest.mark.places_tensors


@pytest.fixture
def run(monkeypatch, capsys, pytestconfig):
    """Runs the uncompiled checks, and returns the exit status and what was printed."""
    monkeypatch.setattr(command, "obstacle_to_compiling", lambda *args: "no compiler here")
    device = pytestconfig.getoption("--device") or "cpu"
    return lambda: (command._main(["--device", device]), capsys.readouterr().out)


def test_it_lists_what_passed_and_what_was_skipped(run):
    status, printed = run()
    assert status == 0 and f"torch {torch.__version__}" in printed
    assert printed.count("skipped: no compiler here") == len(command.CHECKS) >= 10
    assert printed.endswith("{0} passed, 0 failed, {0} skipped\n".format(len(command.CHECKS)))


@pytest.mark.parametrize(
    ("owner", "name", "broken", "line"),
    [
        (tx, "add_metric", lambda *args: None, "losses, metrics and outputs, no checkpoint"),
        (gradients.WatchedCall, "add", lambda *args: None, "a monitor, no checkpoint"),
        (slots.Slot, "receive", lambda *args: None, "and outputs, reentrant checkpoint"),
        (tx, "inject_losses", lambda *args: None, "injected losses, no checkpoint"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_fails_when_a_feature_is_broken(run, monkeypatch, owner, name, broken, line):
    monkeypatch.setattr(owner, name, broken)
    status, printed = run()
    assert status == 1 and f"{line} ... FAILED" in printed


def test_a_device_that_does_not_exist(capsys):
    with pytest.raises(SystemExit, match="2"):
        command._main(["--device", "abacus"])
    assert "cannot use the device 'abacus'" in capsys.readouterr().err
