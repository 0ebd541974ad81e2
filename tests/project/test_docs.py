"""The code in the README and the docs runs, and what they point to exists."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import torchextractx as tx
from tests.helpers.project import ROOT, python_in

pytestmark = pytest.mark.needs_torch(2, 11)

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_IMPORT = r"^(?:import|from) (?:torch\.utils\.)?(lightning|transformers|tensorboard)"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


# The frameworks give advice of their own, about data loaders and the like.
@pytest.mark.filterwarnings("ignore::UserWarning:(lightning|transformers|torch)")
@pytest.mark.parametrize("page", [*filter(python_in, PAGES)], ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = python_in(page)
    for framework in set(re.findall(OPTIONAL_IMPORT, code, re.M)):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text(code)
    runpy.run_path("page.py", run_name=re.sub(r"\W", "_", f"page_{page.stem}"))


@each_page
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for path in re.findall(r"\b(?:tests\w*|examples|benchmarks)/[\w/]+\.py", text):
        assert (ROOT / path).exists(), path
    for path in re.findall(r"`(?:torchextractx/)?(_\w+(?:/\w*|\.py)(?:\.py)?)`", text):
        assert (ROOT / "torchextractx" / path).exists(), path
    for target in re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


def test_the_reference_has_every_export_and_the_readme_every_page():
    reference, readme = (ROOT / "docs/api.md").read_text(), PAGES[0].read_text()
    members = [name for name in dir(tx.NullContext) if name[0] != "_" and name != "behavior"]
    names = [*tx.__all__, *tx.fx.__all__, *tx.backward.__all__, *members]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []
    links = [f"]({page.relative_to(ROOT).as_posix()})" for page in PAGES[1:]]
    assert [link for link in links if link not in readme] == []


@pytest.mark.parametrize("owner", [tx, tx.ExtraContext], ids=["tx", "ExtraContext"])
def test_the_reference_spells_each_signature_as_the_code_does(owner):
    reference = " ".join((ROOT / "docs/api.md").read_text().split())
    checked = 0
    for name, written in re.findall(r"(?<=[` ])(\w+)\(((?:[^()`]|\(\))*)\)", reference):
        is_function = owner is not tx and hasattr(tx, name)  # `add_loss` is listed as one
        if hasattr(owner, name) and not is_function and written:
            parameters = inspect.signature(getattr(owner, name)).parameters
            names = re.findall(r"(?:^|, )\**(\w+)", written.replace("[", ""))
            assert names == [p for p in parameters if p != "self"], name
            checked += 1
    assert checked >= 10
