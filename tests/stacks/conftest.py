import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """The trainers write to the working directory and to the environment."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
