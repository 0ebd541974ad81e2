"""Where Dynamo's internals are not to be had, each call is a graph break."""

import subprocess
import sys

from tests.helpers.project import ROOT

PROGRAM = """
import sys, warnings, torch
import torchextractx as tx
from torchextractx._torch.version import TORCH_VERSION
from tests.models import Stack, batch, check_step, close, with_twin
from tests.helpers.attach import check_tapped_step, energy, foreign_model

sys.modules["torchextractx._torch.dynamo"] = None  # as if a name had gone from torch
with warnings.catch_warnings(record=True) as caught:
    warnings.filterwarnings("always", "torchextractx")
    model, twin = with_twin(Stack(3))
    compiled = torch.compile(model, backend="aot_eager")
    for forwards in (1, 3):
        check_step(model, twin, compiled, forwards=forwards)

    def step(x):
        with tx.ExtraContext(model) as ctx:
            ctx.put("k", 2)
            model(x)
            return ctx["k"] * ctx.total_loss()

    x = batch()
    close(torch.compile(step, backend="aot_eager")(x), 2 * twin.terms(x)[1])
    model, twin = with_twin(foreign_model())
    tx.tap(model, "*.inner", losses={"e": energy})
    try:
        check_tapped_step(model, twin, torch.compile(model, backend="aot_eager"))
    except RuntimeError as error:
        assert TORCH_VERSION < (2, 5) and "cannot be compiled" in str(error)
print(sum("Each call becomes a graph break" in str(warning.message) for warning in caught))
"""


def test_gradients_are_right_after_one_warning():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT).split() == [b"1"]
