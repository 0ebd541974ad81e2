"""What a `TorchFunctionMode` sees beside the model's own calls, and what it cannot see.

The two lists can go if a mode ever stays on inside the functions that it is shown.
"""

from __future__ import annotations

import os
from types import CodeType, FrameType

from torchextractx._python.warn import TORCH_FOLDER

_CHECKPOINT = os.path.join(TORCH_FOLDER, "utils", "checkpoint.py")

# A mode sees each of these as one call, and is off while the functions that it was given run.
TAKES_FUNCTIONS = (
    *("tag_activation_checkpoint", "checkpoint", "invoke_subgraph"),
    *("cond", "while_loop", "scan", "associative_scan", "map_impl"),
)
# The same goes for this function of torch, which is written in Python and makes these calls.
ATTENTION = "multi_head_attention_forward"
CALLS_IN_ATTENTION = (
    "baddbmm",
    "bmm",
    "dropout",
    "linear",
    "scaled_dot_product_attention",
    "softmax",
)


def only_dispatches(code: CodeType) -> bool:
    """Whether this is torch's code between a call and the mode, and no layer of the model."""
    is_torchs = code.co_filename.startswith(TORCH_FOLDER) and code.co_filename != _CHECKPOINT
    return is_torchs and code.co_name != "forward"


def runs_compiled_graph(frame: FrameType) -> bool:
    """A mode stays on while a compiled graph runs, though Dynamo has traced its work into that
    graph already. This can go if Dynamo ever turns such a mode off."""
    if frame.f_code.co_filename.startswith("<eval_with_key>"):
        return hasattr(frame.f_locals.get("self"), "compile_subgraph_reason")
    return "aot_autograd" in frame.f_globals.get("__name__", "")
