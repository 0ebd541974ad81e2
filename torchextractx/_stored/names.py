"""Module paths that saved models hold, and where their names live now. Only ever add rows."""

import importlib
import sys
from types import ModuleType
from typing import Any

MOVED = {
    "_around": "_attach.site",
    "_attach.saved_handles": "_stored.handles",
    "_distributed.inject": "_attach.inject",
    "_graph_calls": "_contexts.symbolic",
    "_localize": "_tracebacks.notes",
    "_localized": "_tracebacks.decorators",
    "_logging": "_attach.layer_logging",
    "_tap": "_attach.tap",
    "_batch": "_batches.batch",
    "_calls": "_contexts.calls",
    "_detach": "_batches.detach",
    "_handle": "_python.handle",
    "_keras_style": "_contexts.keras",
    "backward._watched": "backward._extended",
}

# Names that have not gone with the rest of their module.
RENAMED = {
    "_around.blank_around": "_attach.site.blank_site",
    "_tap._remove": "_stored.handles.remove",
    "_tap._update_fusion": "_stored.handles.restore_fusion",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        old = self.__name__.removeprefix("torchextractx.")
        home, _, name = RENAMED.get(f"{old}.{name}", f"{MOVED[old]}.{name}").rpartition(".")
        return getattr(importlib.import_module(f"torchextractx.{home}"), name)


for _old in MOVED:
    sys.modules[f"torchextractx.{_old}"] = _Moved(f"torchextractx.{_old}")
