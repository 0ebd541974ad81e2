"""Rules for the test suite itself."""

import re

import pytest

from tests.helpers.project import ROOT

# Text is searched, not syntax, so that programs held in strings are covered too.
IMPORT = re.compile(
    r"^[ \t]*(?:from +[\w.]+ +)?import +(?:\([^)]*\)|[^#\n]*)|import_module\(.*", re.MULTILINE
)


def imports_of_tests(source):
    return [line for line in IMPORT.findall(source) if re.search(r"\btest_\w", line)]


def test_no_module_imports_a_test_module():
    files = [ROOT / "conftest.py", *ROOT.glob("tests*/**/*.py")]
    found = {str(file): imports_of_tests(file.read_text()) for file in files}
    assert {file: lines for file, lines in found.items() if lines} == {}


@pytest.mark.parametrize(
    "template",
    [
        "from tests.attach.{} import energy",
        "from .{} import energy",
        "    import tests.attach.{}",
        "from tests.attach import (\n    other,\n    {},\n)",
        'PROGRAM = """\nfrom tests.{} import energy\n"""',
    ],
)
def test_each_spelling_of_such_an_import_is_found(template):
    assert imports_of_tests(template.format("test_tap"))
    assert not imports_of_tests(template.format("helpers"))
