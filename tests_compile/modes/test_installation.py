"""`python -m torchextractx`, as a user runs it."""

import subprocess
import sys

import pytest
import torch

from torchextractx import __main__ as command

pytestmark = pytest.mark.needs_torch(2, 11)

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--device", "cpu", "--backend", "aot_eager"],
        pytest.param([], marks=[no_gpu, pytest.mark.cuda]),
    ],
)
def test_every_check_passes(arguments):
    line = [sys.executable, "-m", "torchextractx", *arguments]
    done = subprocess.run(line, capture_output=True, text=True, timeout=900)
    assert done.stdout.endswith("22 passed, 0 failed, 0 skipped\n"), done.stdout + done.stderr
    assert done.returncode == 0 and "ExtraContext" not in done.stderr


def test_a_backend_that_does_not_exist(capsys):
    with pytest.raises(SystemExit, match="2"):
        command._main(["--device", "cpu", "--backend", "abacus"])
    assert "no backend 'abacus'" in capsys.readouterr().err
