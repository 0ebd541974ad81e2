"""What a context and a tap keep alive, and for how long."""

import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import torchextractx as tx
from tests.models import WIDTH, batch, close

USES = {
    "a context": lambda model: model,
    "a tap": lambda model: tx.monitor(model) and model,
    "an extractor": lambda model: tx.extract(model[0], ""),
    "with_extras": lambda model: tx.with_extras(model[0]),
}


def parametrized():
    layer = nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(parametrize.register_parametrization(layer, "weight", nn.Tanh()))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_parametrized_module_is_freed(use):
    model = parametrized()
    layer = weakref.ref(model[0])
    with tx.ExtraContext(model):
        use(model)(batch())
    del model
    for _ in range(3):  # the module, its class, and what only that held
        gc.collect()
    assert layer() is None


def test_a_module_that_was_tapped_while_parametrized_pickles():
    model, x = parametrized(), batch()
    tx.tap(model, "0", outputs="y")
    parametrize.remove_parametrizations(model[0], "weight")
    loaded = pickle.loads(pickle.dumps(model))
    with tx.ExtraContext(loaded) as ctx:
        loaded(x)
        close(ctx.get_outputs()["y"][0], model(x))


@pytest.mark.parametrize("op", ["sum", "max", None])
@pytest.mark.parametrize("modules", [1, 3])
def test_large_metrics_are_folded_as_they_come(op, modules):
    model, values = nn.Sequential(*[nn.Identity() for _ in range(modules)]), torch.rand(9, 2**17)
    with tx.ExtraContext(model) as ctx:
        for value in values:
            for module in model:
                tx.add_metric(module, "large", value, op)
            assert len(ctx._collector.series["metric"]["large"].terms) <= 2 * modules
        expected = {"sum": modules * values.sum(0), "max": values.amax(0), None: values.mean(0)}
        close(ctx.get_metrics()["large"], expected[op])
