"""The package as users get it."""

import os
import shutil
import subprocess
import sys

import pytest

import torchextractx as tx
from tests.helpers.project import ROOT, python_in

pytestmark = pytest.mark.needs_torch(2, 11)


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", *args, "--quiet", "--no-deps"], check=True)


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_runs_from_an_installation(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "torchextractx", copy / "torchextractx")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        pip("wheel", copy, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            subprocess.run([*git, *command], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    pip("install", requirement, "--target", site)
    assert (site / "torchextractx/py.typed").exists()
    check = f"""
import torchextractx.backward, torchextractx.integrations
assert torchextractx.__file__.startswith({str(site)!r})
assert torchextractx.__version__ == {tx.__version__!r}
"""
    (tmp_path / "start.py").write_text(python_in(ROOT / "README.md") + check)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "start.py"], cwd=tmp_path, env=environment, check=True)


def test_a_release_needs_the_right_tag_and_notes():
    def notes(tag):
        command = [sys.executable, ROOT / ".github/release_notes.py", tag]
        return subprocess.run(command, capture_output=True, text=True)

    wrong = notes("v0.0.1")
    assert wrong.returncode == 1 and "pyproject.toml has version" in wrong.stderr
    right = notes("v" + wrong.stderr.split()[-1].rstrip("."))
    assert right.returncode == 0 and right.stdout.strip() in (ROOT / "CHANGELOG.md").read_text()
    assert right.stdout.strip() and "## " not in right.stdout
