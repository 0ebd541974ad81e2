"""From a term's owner to its dotted path. Dynamo traces this too."""

from __future__ import annotations

from typing import TypeAlias

from torch import nn

from torchextractx._terms.term import Owner
from torchextractx._torch.modules import join, module_paths

# The paths of one module, which stand for it and for everything under it.
Scope: TypeAlias = tuple[str, ...]

WHOLE_MODEL: Scope = ("",)


class Paths:
    """Walks the model only when a path is first asked for, which most steps never do."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.walked: list[dict[int, list[str]]] = []

    def of_module(self, module: nn.Module) -> list[str]:
        if not self.walked:
            self.walked.append(module_paths(self.root))
        return self.walked[0].get(id(module), [])

    def all_of(self, owner: Owner) -> list[str]:
        if owner is None or isinstance(owner, str):
            return [owner or ""]
        module, subpath = owner if isinstance(owner, tuple) else (owner, "")
        return [join(path, subpath) for path in self.of_module(module)] or [""]

    def first_of(self, owner: Owner) -> str:
        """The path under which a term is read: `""` for the root and for an unknown owner."""
        return self.all_of(owner)[0]

    def is_within(self, owner: Owner, scope: Scope) -> bool:
        if "" in scope:
            return True
        prefixes = tuple([f"{path}." for path in scope])
        return any([f"{path}.".startswith(prefixes) for path in self.all_of(owner)])
