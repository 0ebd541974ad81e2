"""Small random models with views, changes in place, shared modules and nested outputs."""

import functools
import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers.observed import check_row
from tests.models import WIDTH, Script

LEAVES = [
    lambda: nn.Linear(WIDTH, WIDTH),  # on three axes it returns a view
    nn.Tanh,
    nn.Identity,
    lambda: Script(lambda self, x: x.reshape(-1).view(x.shape)),
    lambda: Script(lambda self, x: x.repeat(1, 1, 2)[..., 1 : WIDTH + 1]),
]


class Tree(nn.Module):
    def __init__(self, draw, depth, made):
        super().__init__()
        self.way = draw.choice(["chain", "residual", "in place", "nested", "checkpoint"])
        self.a, self.b = (_child(draw, depth, made) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)
        self.scale = nn.Linear(WIDTH, WIDTH)
        self.is_plain = False  # a twin has no checkpoints

    def forward(self, x):
        a, b = (lambda x, m=m: first(m(x)) for m in (self.a, self.b))
        if self.way == "residual":
            return a(x) + b(x) * x
        if self.way == "in place":
            return b(self.relu(self.scale(a(x))))
        if self.way == "nested":
            h = a(x).sin()
            return h, {"again": h, "more": [b(h) * 2]}
        if self.way == "checkpoint" and not self.is_plain:
            return checkpoint(lambda x: b(a(x)), x, use_reentrant=False)
        return b(a(x))


def _child(draw, depth, made):
    if made and draw.random() < 0.2:
        return draw.choice(made)
    is_leaf = not depth or draw.random() < 0.4
    module = draw.choice(LEAVES)() if is_leaf else Tree(draw, depth - 1, made)
    made.append(module)
    return module


def first(output):
    return output[0] + output[1]["more"][0] if type(output) is tuple else output


def random_model(seed, depth=2):
    torch.manual_seed(seed)
    return nn.Sequential(Tree(random.Random(seed), depth, [])).double()


def step(call, x):
    y = first(call(x))
    y.sin().sum().backward()
    return y


def by_plain_hooks(twin, x):
    """The tensors behind each key. Nothing works in place here, so `retain_grad` sees all."""
    seen = {}

    def keep(path, module, args, output):
        tensors = {"output": output}
        if type(output) is tuple:
            tensors = {"output": output[0], "output.1.more.0": output[1]["more"][0]}
        for name, tensor in tensors.items():
            tensor.retain_grad()
            seen.setdefault(f"{path}/{name}".lstrip("/"), []).append(tensor)

    for path, module in twin.named_modules():
        module.inplace, module.is_plain = False, True
        module.register_forward_hook(functools.partial(keep, path))
    step(twin, x)
    return seen


def check_against(stats, seen):
    assert {key for key in stats if "output" in key} == {
        key + end for key in seen for end in ("", ".grad")
    }
    for key, tensors in seen.items():
        check_row(stats[key], *tensors)
        check_row(stats[f"{key}.grad"], *[tensor.grad for tensor in tensors])
