import os
import re
import subprocess
import sys

import pytest

from tests.helpers.project import ROOT

pytestmark = pytest.mark.needs_torch(2, 11)
STARTUP = ROOT / "tests/helpers/startup"


def run(*args, **environment):
    """The program's output. It must end well, and without a warning from this package."""
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **environment}
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert "torchextractx warned" not in result.stderr, result.stderr
    return result.stdout


def test_a_warning_of_ours_fails_an_example_and_others_do_not():
    run("-c", "import warnings; warnings.warn('advice from another library')")
    with pytest.raises(AssertionError, match="No active ExtraContext"):
        run("-c", "import torch, torchextractx as tx; tx.add_metric(torch.nn.ReLU(), 'm', 1.0)")


def falls(output, label):
    values = [float(value) for value in re.findall(rf"{label} ([\d.]+)", output)]
    return values[-1] < 0.8 * values[0]


def test_the_demo_trains_eagerly_without_a_compiler(tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "load.png"
    output = run("examples/mixture_of_experts.py", "--steps=50", "--plot", plot, CXX="absent-c++")
    assert "No C++ compiler found" in output and "router_z  blocks.1.moe" in output
    assert falls(output, " loss") and plot.read_bytes().startswith(b"\x89PNG")


def test_the_monitor_warns_before_the_loss_does_and_the_repair_works(tmp_path):
    pytest.importorskip("matplotlib")
    output = run("examples/diverging_run.py", "--eager", "--plot", tmp_path / "layers.png")
    broken, repaired = (
        [
            tuple(map(float, found))
            for found in re.findall(r"loss ([\d.]+) .*output +([\d.]+)", part)
        ]
        for part in output.split("With normalized")
    )
    lowest, scores_then = min(broken)
    assert scores_then > 30 and broken[-1][0] > lowest + 0.3
    assert repaired[-1][0] < lowest + 0.1 and max(scores for _, scores in repaired) < 10
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_torchrun_example(wrapper):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nnodes=1"]
    device = "lo0" if sys.platform == "darwin" else "lo"
    output = run(
        *torchrun, *loopback, "examples/distributed.py", wrapper, GLOO_SOCKET_IFNAME=device
    )
    assert "rows 80" in output and falls(output, " loss")


@pytest.mark.network
def test_the_distillation_example():
    pytest.importorskip("transformers")
    assert falls(run("examples/distillation.py", "--steps=10"), "distance")


@pytest.mark.network
def test_compare_names_both_mistakes_of_the_port():
    pytest.importorskip("transformers")
    broken, mended = run("examples/porting.py").split("With the tanh form")
    assert "Faulty: attn.c_proj mlp.act\n" in broken and "The runs agree" in mended
