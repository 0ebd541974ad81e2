"""Setting up, when the first try goes wrong."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers.project import ROOT

pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")


def test_too_old_a_python_is_named_and_is_not_kept(tmp_path):
    def make(python):
        command = ["make", ".venv/torch-0", "TORCH=0", f"PYTHON={python}", "INSTALL=true"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    shutil.copy(ROOT / "Makefile", tmp_path)
    old = tmp_path / "python3.8"
    pretend = "import sys; sys.version_info = (3, 8); exec(sys.argv[2])"
    old.write_text(f'#!/bin/sh\nexec {sys.executable} -c "{pretend}" "$@"\n')
    old.chmod(0o755)
    refused = make(old)
    assert refused.returncode and "Python 3.10 or later" in refused.stdout
    assert not (tmp_path / ".venv").exists()

    python = tmp_path / ".venv/bin/python"  # as a try that failed later would have left it
    python.parent.mkdir(parents=True)
    python.symlink_to(old)
    assert make(sys.executable).returncode == 0
    assert python.resolve() != old
