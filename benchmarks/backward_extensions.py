"""Time a forward and backward pass with each extension, beside BackPACK and `vmap(grad)`.

    pip install --no-deps --target DIR backpack-for-pytorch einops unfoldNd
    PYTHONPATH=DIR python benchmarks/backward_extensions.py

The contenders take turns on one thread, after their results have been checked against each other.
Without BackPACK its column is left out.
"""

import argparse
import copy
import importlib.util
import statistics
import time

import torch
from torch import nn

from torchextractx import backward

FROM_SAMPLES = {
    "BatchGrad": lambda rows: rows,
    "BatchL2Grad": lambda rows: rows.flatten(1).square().sum(1),
    "SumGradSquared": lambda rows: rows.square().sum(0),
    "Variance": lambda rows: rows.var(0, unbiased=False),
}


def mlp():
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), (784,)


def cnn():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(2048, 10)), (3, 32, 32)


def contenders(model, x, y, name):
    """Functions that each run one step. All but the plain one return the statistic."""
    field = getattr(backward, name).savefield

    def plain(model=model):
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()

    def extended(extend, block, extension):
        own = extend(copy.deepcopy(model))

        def step():
            with block(extension):
                plain(own)
            return [getattr(parameter, field) for parameter in own.parameters()]

        return step

    def sample_loss(values, sample, target):
        logits = torch.func.functional_call(model, values, (sample[None],))
        return nn.functional.cross_entropy(logits, target[None]) / len(x)

    def vectorized():
        values = {key: value.detach() for key, value in model.named_parameters()}
        rows = torch.func.vmap(torch.func.grad(sample_loss), (None, 0, 0))(values, x, y)
        return [FROM_SAMPLES[name](value) for value in rows.values()]

    steps = {
        "torchextractx": extended(backward.extend, backward.extensions, getattr(backward, name)())
    }
    if importlib.util.find_spec("backpack"):
        import backpack

        extension = getattr(backpack.extensions, name)()
        steps["BackPACK"] = extended(backpack.extend, backpack.backpack, extension)
    steps["vmap(grad)"] = vectorized
    reference = vectorized()
    for step in steps.values():
        for found, expected in zip(step(), reference, strict=True):
            assert (found - expected).norm() <= 1e-3 * expected.norm()
    return {"plain step": plain, **steps}


def median_milliseconds(steps, rounds):
    times = {label: [] for label in steps}
    for _ in range(rounds):
        for label, step in steps.items():
            step()  # so that no contender pays for the caches that the one before it left
            start = time.perf_counter()
            step()
            times[label].append(1e3 * (time.perf_counter() - start))
    return {label: statistics.median(values) for label, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, batch {options.batch}, median ms of {options.rounds} rounds")
    for build in (mlp, cnn):
        model, shape = build()
        x, y = torch.randn(options.batch, *shape), torch.randint(10, (options.batch,))
        for name in FROM_SAMPLES:
            medians = median_milliseconds(contenders(model, x, y, name), options.rounds)
            cells = "  ".join(f"{label} {value:6.2f}" for label, value in medians.items())
            print(f"{build.__name__} {name:15} {cells}")


if __name__ == "__main__":
    main()
