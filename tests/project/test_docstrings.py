"""Each public name has a docstring, and each `>>>` example in the package runs."""

import ast
import doctest
import functools
import inspect
import re
import sys
import types

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.helpers.project import ROOT

PACKAGE = ROOT / "torchextractx"


def docstrings(node, names=()):
    """Read from the source, so that no framework is imported and no private helper is missed."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Expr(value=ast.Constant(value=str(text))):
                yield names, text, child.lineno
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield from docstrings(child, (*names, name))
            case _:
                yield from docstrings(child, names)


def examples():
    for file in sorted(PACKAGE.rglob("*.py")):
        for names, text, line in docstrings(ast.parse(file.read_bytes())):
            if ">>>" in text:
                name = ".".join([*file.relative_to(PACKAGE).with_suffix("").parts, *names])
                compiles = re.search(r"\.compile\(|\.compare\(|torch\.export\.\w+\(", text)
                marks = [pytest.mark.needs_torch(2, 11)] if compiles else []
                yield pytest.param(name, text, file, line, id=name, marks=marks)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """An example's globals. They belong to a real module, which pickle and Dynamo look up."""
    module = types.ModuleType("docstring_example")
    vars(module).update(torch=torch, nn=nn, tx=tx)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    yield vars(module)
    tx.backward.CTX.remove_hooks()


# The frameworks give advice of their own, about data loaders and the like.
@pytest.mark.filterwarnings("ignore::UserWarning:(lightning|transformers|torch)\\b")
@pytest.mark.parametrize(("name", "text", "file", "line"), [*examples()])
def test_the_example_runs(name, text, file, line, namespace):
    for framework in ("lightning", "transformers"):
        if framework in file.stem or re.search(rf">>> (import|from) \S*{framework}", text):
            pytest.importorskip(framework)
    if "plot_stats(" in text:
        pytest.importorskip("matplotlib")
    example = doctest.DocTestParser().get_doctest(text, {}, name, str(file), line - 1)
    example.globs = namespace
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    report = []
    results = doctest.DocTestRunner(verbose=False, optionflags=flags).run(
        example, out=report.append, clear_globs=False
    )
    if results.failed:
        pytest.fail("".join(report), pytrace=False)


def public_names():
    yield from tx.__all__
    for module in ("fx", "backward"):
        yield module
        yield from (f"{module}.{name}" for name in getattr(tx, module).__all__)
    for cls in (tx.ExtraContext, tx.NullContext):
        for name, member in inspect.getmembers(cls):
            if name[0] != "_" and (inspect.isroutine(member) or isinstance(member, property)):
                yield f"{cls.__name__}.{name}"


@pytest.mark.parametrize("name", [*public_names()])
def test_a_public_name_has_a_docstring(name):
    target = functools.reduce(getattr, name.split("."), tx)
    # A method may inherit its docstring, as `help` shows that one. A class needs its own.
    text = target.__doc__ if inspect.isclass(target) else inspect.getdoc(target)
    assert text and text.strip()
    assert not text.startswith(f"{name.split('.')[-1]}("), "this is what `dataclass` generates"
