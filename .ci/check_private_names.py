"""Fail if the package uses a private torch name outside `_torch/`.

Any torch release may change such a name, so all of them lie in one folder. Run
`python .ci/check_private_names.py [PACKAGE_FOLDER]`, as `make lint` does.

Source code does not say whose attribute `x._name` is. So a name with a leading underscore counts
as foreign unless the package itself defines it, whether it is an attribute or a string. Files named
`integrations/_*_internals.py` may use foreign names, for their framework, but not those that are
known to be torch's.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from torch import nn

PACKAGE = Path(__file__).parents[1] / "torchextractx"
FRAMEWORKS = {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"}
# The standard library documents these, in spite of their underscores.
STANDARD_LIBRARY = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
STANDARD_LIBRARY |= {"_current_frames", "_getframe"}
# Torch does not document these, though they look public.
UNDOCUMENTED = {
    "BackwardCFunction",
    "activation_relu_or_gelu",
    "pytree_info",
    "recompute_fn",
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "run_function",
}


def is_private(name: str) -> bool:
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


# These are torch's even if the package assigns to them.
KNOWN_TORCH_NAMES = {*filter(is_private, dir(nn.Module())), "_is_replica", "_orig_mod"}
KNOWN_TORCH_NAMES |= UNDOCUMENTED

# Ours, though nothing in the source shows it: an op, and attributes that saved objects hold.
OWN_NAMES = {"_hand_in", "_fusable_without_taps", "_loss_weights"}


def strings(*nodes: ast.AST | None) -> list[str]:
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return [value for value in constants if isinstance(value, str)]


def defined_names(tree: ast.Module) -> Iterator[str]:
    """The names that a file gives to its globals, to class members, to attributes and to keys."""
    for node in ast.walk(tree):
        match node:
            case ast.Module(body=body) | ast.ClassDef(body=body):
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                            yield name
                        case ast.Assign(targets=[ast.Name(id="__slots__")], value=slots):
                            yield from strings(*ast.walk(slots))
                        case ast.Assign(targets=[ast.Name(id=name)]):
                            yield name
                        case ast.AnnAssign(target=ast.Name(id=name)):
                            yield name
            case ast.Attribute(attr=name, ctx=ast.Store()):
                yield name
            case (
                ast.Subscript(slice=key, ctx=ast.Store())
                | ast.Call(func=ast.Name(id="setattr"), args=[_, key, _])
                | ast.Call(func=ast.Attribute(attr="setdefault"), args=[key, *_])
            ):
                yield from strings(key)
            case ast.Dict(keys=keys):
                yield from strings(*keys)
            case ast.Call(func=ast.Attribute(attr="update"), keywords=keywords):
                yield from (keyword.arg for keyword in keywords if keyword.arg)


def imports(tree: ast.Module) -> Iterator[tuple[int, str, str]]:
    """The line, the dotted path and the local name of each absolute import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.lineno, alias.name, alias.asname or alias.name.split(".")[0]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            for alias in node.names:
                yield alias.lineno, f"{node.module}.{alias.name}", alias.asname or alias.name


def root_name(node: ast.expr) -> str | None:
    """`a` for the expression `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def foreign_names(tree: ast.Module, own: set[str], is_internals: bool) -> Iterator[tuple[int, str]]:
    """The line and the spelling of each name that this file may not use."""
    guarded_packages = {"torch"} if is_internals else {"torch", *FRAMEWORKS}

    def is_private_path(path: str) -> bool:
        package, *parts = path.split(".")
        hidden = any(is_private(part) or part in UNDOCUMENTED for part in parts)
        return package in guarded_packages and hidden

    def is_foreign(name: str) -> bool:
        return name in KNOWN_TORCH_NAMES or (
            is_private(name) and name not in own and not is_internals
        )

    from_torch = set()
    for line, path, local_name in imports(tree):
        if path.split(".")[0] == "torch":
            from_torch.add(local_name)
        if is_private_path(path):
            yield line, path

    # In `f"{name}_sum"` and `name + "_sum"`, the string is a piece of a name and not a key.
    joins = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr | ast.BinOp)]
    pieces = {piece for node in joins for piece in ast.iter_child_nodes(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            via_torch = root_name(node) in from_torch and node.attr not in OWN_NAMES
            if is_foreign(node.attr) or (is_private(node.attr) and via_torch):
                yield node.end_lineno or node.lineno, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in pieces:
            is_path = re.fullmatch(r"[\w.]+", node.value) is not None
            if is_foreign(node.value) or (is_path and is_private_path(node.value)):
                yield node.lineno, node.value


def check(package: Path) -> list[str]:
    """One line for each misplaced name, such as `package/file.py:3: _modules`."""
    files = [file.relative_to(package) for file in sorted(package.rglob("*.py"))]
    trees = {
        file: ast.parse((package / file).read_bytes(), str(file))
        for file in files
        if file.parts[0] != "_torch"
    }
    internals = {file for file in trees if file.match("integrations/_*_internals.py")}
    own = (
        STANDARD_LIBRARY
        | OWN_NAMES
        | {part for file in files for part in file.with_suffix("").parts}
    )
    # What `_torch/` and the internals files assign to is likely foreign, so it does not count.
    for file in trees.keys() - internals:
        own.update(defined_names(trees[file]))
    return [
        f"{package.name}/{file.as_posix()}:{line}: {name}"
        for file, tree in trees.items()
        for line, name in sorted(set(foreign_names(tree, own, file in internals)))
    ]


def main() -> None:
    package = Path(sys.argv[1]) if len(sys.argv) > 1 else PACKAGE
    if not (package / "__init__.py").exists():
        sys.exit(f"{package} is not the folder of a package.")
    if problems := check(package):
        advice = (
            "These names are private to another library. Use torch's in a function in _torch/, "
            "and a framework's in integrations/_<framework>_internals.py."
        )
        sys.exit("\n".join([*problems, advice]))


if __name__ == "__main__":
    main()
