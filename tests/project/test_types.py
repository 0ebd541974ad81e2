"""What `mypy --strict` says about a user's code, and about the examples."""

import re
import subprocess
import sys

import pytest

from tests.helpers.project import ROOT

pytestmark = pytest.mark.needs_torch(2, 11)

# A line that must be reported ends in the error's code.
USER = """\
import torch
import torchextractx as tx
from torch import Tensor, nn
from torchextractx.backward import BatchGrad, extend, extensions


def size(module: nn.Linear, args: tuple[Tensor], output: Tensor) -> Tensor:
    return output.std()


def steer(module: nn.Module, args: object, kwargs: dict[str, object], output: Tensor) -> None:
    tx.add_metric(module, "size", lambda: output.norm(), weight=len(output))


model, x = nn.Linear(2, 2), torch.ones(2)
with tx.tap(model, nn.Linear, losses={"size": size}, metrics={"m": lambda m, a, y: y.mean()}):
    pass
tx.tap(model, ["", nn.Linear], steer, with_kwargs=True, outputs="h", gradients="h").remove()
tx.extract(torch.compile(model), lambda module: module.training)
with tx.ExtraContext(torch.compile(model), ignore="metric/*") as ctx, ctx.paused(model):
    total: Tensor = ctx.total_loss({"a": 0.5, "b": x}) + ctx.pop_loss(within=model)
    ratio: float = ctx.gradient_report(total)["a"].ratio
    tx.get_context(model).add_loss("a", tx.watch(model, "x", x))
    ctx.total_los()  # attr-defined
    text: str = ctx.get_metrics()["m"]  # assignment
with extensions(BatchGrad()):
    extend(model)
tx.add_los(model, "a", x)  # attr-defined
tx.add_loss(model, 1, x)  # arg-type
tx.tap(model, "", losses=size)  # arg-type
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """One run for all, since most of its time goes to reading torch."""
    pytest.importorskip("mypy")
    folder = tmp_path_factory.mktemp("types")
    (folder / "user.py").write_text(USER)
    options = [
        "--strict",
        "--config-file=",
        "--cache-dir=.mypy_cache/strict",
        "--follow-imports=silent",  # as for an installed package; `make lint` checks ours
        "--untyped-calls-exclude=torch",  # such as `Tensor.backward`
    ]
    files = [folder / "user.py", *sorted(ROOT.glob("examples/*.py"))]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *files], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1, result.stdout + result.stderr
    return [line for line in result.stdout.splitlines() if ": error: " in line]


def test_mistakes_are_found_and_correct_code_passes(errors):
    found = re.findall(r"user\.py:(\d+): error: .*\[([a-z-]+)\]$", "\n".join(errors), re.M)
    lines = enumerate(USER.splitlines(), 1)
    assert found == [(str(n), line.split("  # ")[1]) for n, line in lines if "  # " in line], errors


def test_the_examples_pass(errors):
    assert not [error for error in errors if "user.py" not in error], "\n".join(errors)
