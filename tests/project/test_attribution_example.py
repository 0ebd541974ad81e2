import re
import runpy
import sys

import pytest

from tests.helpers.project import ROOT


@pytest.mark.network
@pytest.mark.needs_torch(2, 11)
def test_the_fact_moves_from_the_country_to_the_last_word(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    plot = tmp_path / "attribution.png"
    monkeypatch.setattr(sys, "argv", ["attribution_patching.py", "--plot", str(plot)])
    runpy.run_path(str(ROOT / "examples/attribution_patching.py"), run_name="__main__")
    rows = re.findall(r"(\w+) +estimated +(\S+) +measured +(\S+)", capsys.readouterr().out)
    assert (len(rows), rows[1][0], rows[-1][0]) == (7, "France", "of")
    assert float(rows[-1][1]) == pytest.approx(float(rows[-1][2]), rel=0.3)
    assert plot.read_bytes().startswith(b"\x89PNG")
