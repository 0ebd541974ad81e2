import os
import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """The trainers write to the working directory, the environment and accelerate's state."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
