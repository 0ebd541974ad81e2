"""Ops that only this package puts into graphs. No saved program holds one.

By default such an op runs above autograd while AOTAutograd traces, and leaves only what it
computes. Torch caches a compiled graph under the names of its ops, and would go on running what an
earlier release computed. So each name ends in a hash of the code behind the ops.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeAlias

import torch

from torchextractx._torch.frames import inline_only
from torchextractx._torch.tracers import keep_through_dead_code_elimination

Op: TypeAlias = Callable[..., Any]

_FOLDERS = [resources.files("torchextractx") / name for name in ("_store", "_terms", "_torch")]
_FILES = [file for folder in _FOLDERS for file in folder.iterdir() if file.name.endswith(".py")]
_HASH = zlib.crc32(b"".join(sorted(file.read_bytes() for file in _FILES)))
library = torch.library.Library("torchextractx", "DEF")  # of the public ops too


def define_private(schema: str, function: Op, *keys: str, fake: Op | None = None) -> Op:
    stem, _, signature = schema.partition("(")
    name = f"{stem}_{_HASH:08x}"
    if hasattr(torch.Tag, "cudagraph_unsafe"):  # a CUDA graph would replay no Python
        library.define(f"{name}({signature}", tags=(torch.Tag.cudagraph_unsafe,))
    else:
        library.define(f"{name}({signature}")
    for key in keys or ["CompositeImplicitAutograd"]:
        library.impl(name, inline_only(function), key)
    op = getattr(torch.ops.torchextractx, name).default
    if fake is not None and hasattr(torch.library, "register_fake"):
        torch.library.register_fake(op, fake, lib=library)
    return keep_through_dead_code_elimination(op)
