"""Inductor writes its GPU kernels for CPU tensors, and Triton interprets them.

The fixture does this under TRITON_INTERPRET=1, which needs `triton` on the path.
"""

import os
import re
import runpy

import pytest
import torch

BLOCK = 16


class Interpreted:
    def __init__(self, name, source, folder):
        source = re.sub(r"@triton_heuristics\.\w+\(.*?\n\)\n", "", source, flags=re.S)
        source = re.sub(r"triton_helpers\.set_driver_to_\w+\(\)", "", source)
        (folder / f"{name}.py").write_text(source)
        self.scope = runpy.run_path(str(folder / f"{name}.py"))  # the kernel's globals
        self.kernel, head = self.scope[name], re.search(rf"def {name}\((.*)\):", source)[1]
        self.names = [part.split(":")[0].strip() for part in head.split(",")]

    def run(self, *args, stream=None):
        given = dict(zip(self.names, args, strict=False))
        blocks = dict.fromkeys(self.names[len(args) :], BLOCK)
        grid = [-(-given[f"{axis}numel"] // BLOCK) for axis in "xyz" if f"{axis}numel" in given]
        self.kernel[tuple(grid)](*[a.detach() if torch.is_tensor(a) else a for a in args], **blocks)


@pytest.fixture(autouse=True)
def gpu_kernels(monkeypatch, tmp_path_factory):
    if not os.environ.get("TRITON_INTERPRET"):
        yield
        return
    kernels = []

    def triton(self, name, source, device_str="cpu"):
        kernels.append(Interpreted(name, source, tmp_path_factory.mktemp("kernel")))
        return kernels[-1]

    monkeypatch.setattr("torch._inductor.async_compile.AsyncCompile.triton", triton)
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter")
    with torch._inductor.config.patch(cpu_backend="triton", force_disable_caches=True):
        yield
    assert kernels, "Inductor wrote no Triton kernel"
