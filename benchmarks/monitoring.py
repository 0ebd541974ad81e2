"""What `monitor` costs, beside plain hooks that compute the same fields."""

import contextlib
import functools

import torch
import torch.nn.functional as F
from basics import peak_bytes
from features import warmed
from timing import interleave, row
from torch import nn

import torchextractx as tx
from torchextractx.backward import BatchGrad, extend, extensions

PLAIN, MONITOR, OFF, HOOKS, DEBUG = "plain", "monitor", "off", "hooks", "DebugUnderflowOverflow"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = nn.GELU()

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(-2))
        return x + self.down(self.activation(self.up(self.mlp_norm(x))))


class HookedBlock(Block):
    """Dynamo does not guard on hooks, and would give these blocks the plain model's graph."""


def fields(x):
    """As one would write them by hand. The powers are of `x / absmax`, or those of small gradients
    would be zero."""
    x = x.detach().float()
    is_finite = x.isfinite()
    finite, count = torch.where(is_finite, x, 0), is_finite.sum()
    absmax = finite.abs().amax()
    squares = (finite / absmax).square()
    square = squares.sum() / count
    shares = [x.numel() - count, (x == 0).sum() / x.numel(), finite.sum() / count]
    kurtosis = squares.square().sum() / count / square**2
    return torch.stack([*shares, square.sqrt() * absmax, absmax, kurtosis])


def add_hooks(modules):
    """Return the function that reads the rows. A gradient hook that stores its result cannot be
    compiled, so it writes into a buffer."""
    parameter = next(modules[0].parameters())
    rows = [torch.zeros(6, device=parameter.device) for _ in range(2 * len(modules))]

    def hook(value_row, gradient_row, module, args, output):
        def on_gradient(gradient):
            gradient_row.copy_(fields(gradient))
            return gradient

        value_row.copy_(fields(output))
        output.register_hook(on_gradient)

    for index, module in enumerate(modules):
        module.register_forward_hook(functools.partial(hook, *rows[2 * index : 2 * index + 2]))
    return lambda: torch.stack(rows).tolist()


def make_step(contender, chosen, compiled, options):
    torch.manual_seed(0)
    width, dtype = options.width, getattr(torch, options.dtype)
    block = HookedBlock if contender == HOOKS else Block
    model = nn.Sequential(*[block(width) for _ in range(4)]).to(options.device, dtype)
    x = torch.randn(options.sequences, 128, width, device=options.device, dtype=dtype)
    read = None
    if contender in (MONITOR, OFF):
        tx.monitor(model, Block if chosen == "blocks" else "*")
    elif contender == HOOKS:
        read = add_hooks(list(model if chosen == "blocks" else model.modules()))
    elif contender == DEBUG:
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)
    call = torch.compile(model, fullgraph=contender != HOOKS) if compiled else model

    def step():
        ours, ignore = contender in (MONITOR, OFF), "stats/*" if contender == OFF else ()
        with tx.ExtraContext(model, ignore=ignore) if ours else contextlib.nullcontext() as ctx:
            call(x).square().mean().backward()
            results = ctx.get_stats() if ours else read and read()
        model.zero_grad()
        return results

    return warmed(step, options.device)


def check_agreement(stats, rows):
    ours, theirs = sorted(row.rms for row in stats.values()), sorted(row[3] for row in rows)
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)


def settings(options):
    """Transformers' tool always takes every module, and reads each value in Python."""
    for compiled in [mode == "whole" for mode in options.modes if mode in ("eager", "whole")]:
        for chosen in ("blocks", "every module"):
            torch.compiler.reset()
            names = [PLAIN, MONITOR, OFF, HOOKS]
            names += [DEBUG] if chosen != "blocks" and not compiled else []
            steps = {name: make_step(name, chosen, compiled, options) for name in names}
            check_agreement(steps[MONITOR](), steps[HOOKS]())
            yield f"{chosen}, {'Inductor' if compiled else 'eager'}", steps


def steps(options):
    for label, contenders in settings(options):
        yield row(label, interleave(contenders, 3 * options.seconds), PLAIN)


def memory(options):
    for label, contenders in settings(options):
        peaks = {name: [peak_bytes(step, options.device)] for name, step in contenders.items()}
        yield row(f"peak memory, {label}", peaks, PLAIN, "MB")


def decoding(options):
    """One token through 33 modules of width 64, where Python sets the pace."""
    token, means = torch.randn(1, 1, 64, device=options.device), []

    def contender(attach, in_context=False):
        model = nn.Sequential(*[Block(64) for _ in range(4)]).to(options.device).eval()
        attach(model)

        def step():
            block = tx.ExtraContext(model) if in_context else contextlib.nullcontext()
            with torch.inference_mode(), block:
                for _ in range(8):
                    model(token)
            means.clear()

        return warmed(step, options.device)

    def hooks(hook):
        return lambda model: [module.register_forward_hook(hook) for module in model.modules()]

    def tap(model):
        tx.tap(model, "*", metrics={"mean": lambda module, args, y: y.mean()})

    contenders = {
        PLAIN: contender(lambda model: None),
        "idle tap": contender(tap),
        "empty hooks": contender(hooks(lambda module, args, y: None)),
        "active tap": contender(tap, in_context=True),
        HOOKS: contender(hooks(lambda module, args, y: means.append(y.mean()))),
        MONITOR: contender(tx.monitor, in_context=True),
    }
    yield row("decoding", interleave(contenders, options.seconds), PLAIN)


def per_sample(options):
    """`BatchGrad` on two blocks of width 128, for 16 sequences of 32 tokens."""
    x = torch.randn(16, 32, 128, device=options.device)

    def contender(is_monitored):
        model = extend(nn.Sequential(Block(128), Block(128)).to(options.device))
        if is_monitored:
            tx.monitor(model)

        def step():
            with extensions(BatchGrad()), tx.ExtraContext(model) as ctx:
                model(x).square().mean().backward()
                ctx.get_stats()
            model.zero_grad()

        return warmed(step, options.device)

    contenders = {PLAIN: contender(False), MONITOR: contender(True)}
    yield row("per-sample gradients", interleave(contenders, options.seconds), PLAIN)
