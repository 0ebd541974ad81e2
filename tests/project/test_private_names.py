"""The lint check that keeps private torch names in one folder, on sample packages."""

import runpy
import subprocess
import sys

import pytest

from tests.helpers.project import ROOT

SCRIPT = ROOT / ".ci/check_private_names.py"
check = runpy.run_path(str(SCRIPT))["check"]

OWN_CLASS = """
class Own:
    __slots__ = ("_slot",)
    _declared: int

    def _method(self):
        self._assigned = 1
"""


@pytest.fixture
def names_in(tmp_path):
    def write_and_check(source, file="sample.py"):
        for name, text in {"__init__.py": "", "_own.py": OWN_CLASS, file: source}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return [problem.split()[-1] for problem in check(tmp_path)]

    return write_and_check


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch.utils import _pytree as pytree", "torch.utils._pytree"),
        ("from torch._guards import Source", "torch._guards.Source"),
        ("import_module('torch._dynamo')", "torch._dynamo"),
        ("import torch\ntorch._C.Graph", "_C"),
        ("from torch import fx\nfx.node._method", "_method"),
        ("module._modules.items()", "_modules"),
        ("module._forward_hooks = {}", "_forward_hooks"),
        ("vars(module)['_parameters']", "_parameters"),
        ("'_is_replica' in vars(module)", "_is_replica"),
        ("WRAPPED = ('_orig_mod', 'module')", "_orig_mod"),
        ("frame.recompute_fn = f", "recompute_fn"),
        ("hasattr(node, 'run_function')", "run_function"),
        ("tensor._added_in_a_later_release()", "_added_in_a_later_release"),
        ("getattr(tensor, '_added_in_a_later_release')", "_added_in_a_later_release"),
    ],
)
def test_a_torch_name_is_allowed_only_in_the_torch_folder(names_in, source, name):
    assert names_in(source, "_torch/sample.py") == []
    assert names_in(source) == [name]


@pytest.mark.parametrize(
    "source",
    [
        "x._slot, x._declared, x._method(), getattr(x, '_assigned')",
        "vars(x).setdefault('_cache', {})\nx._cache",
        "vars(x)['_cache'] = 1\nvars(x).pop('_cache')",
        "vars(f).update(_flag=True)\nhasattr(f, '_flag')",
        "from package._own import Own\nimport_module('_own')",
        "sys._getframe(), pair._replace(a=1), x.__dict__",
        "f'{name}_sum', name + '_sum'",
        "'''torch._C and module._modules may be named in prose.'''",
    ],
)
def test_other_names_are_allowed_anywhere(names_in, source):
    assert names_in(source) == []


def test_a_frameworks_names_are_allowed_only_in_its_internals_file(names_in):
    source = "from lightning.pytorch.loops import _FitLoop\ntrainer._results\nmodule._modules"
    assert names_in(source, "integrations/_lightning_internals.py") == ["_modules"]
    names_in("", "integrations/_lightning_internals.py")
    found = names_in(source, "integrations/lightning.py")
    assert found == ["lightning.pytorch.loops._FitLoop", "_results", "_modules"]


def test_the_command_fails_and_names_the_line(names_in, tmp_path):
    names_in("\nmodule._modules")
    command = [sys.executable, SCRIPT, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "/sample.py:2: _modules" in result.stderr
