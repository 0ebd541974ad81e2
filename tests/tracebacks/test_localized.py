import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.helpers.tracebacks import Block, Child, OldStyle, Raising, failure, notes
from torchextractx._tracebacks.decorators import LocalizedException, localized, localized_module
from torchextractx._tracebacks.notes import localize

NamedLinear = localized_module(nn.Linear)


def test_any_method():
    class Parser:
        @localized
        def parse(self, text, *, base=10):
            return int(text, base)

    parser = Parser()
    assert parser.parse("11", base=2) == 3
    with pytest.raises(LocalizedException, match=r"^Exception in <unnamed Parser>$") as caught:
        parser.parse("x")
    assert type(caught.value.__cause__) is ValueError


@pytest.mark.parametrize(
    "make",
    [
        lambda **k: NamedLinear(2, 2, **k),
        Block,
        Child,
        OldStyle,
        localized_module(Block),
    ],
)
def test_decorated_classes_name_their_failures_once(make):
    assert make().name is None
    module = make(name="head")
    for one in (module, copy.deepcopy(module)):
        with pytest.raises(LocalizedException, match=r"^Exception in head$") as caught:
            one(torch.ones(7))
        assert type(caught.value.__cause__) is RuntimeError


@pytest.mark.parametrize("make", [lambda **k: NamedLinear(2, 2, **k), Block, Child, OldStyle])
def test_instances_pickle(make):
    module = make(name="head")
    loaded = pickle.loads(pickle.dumps(module))
    assert type(loaded) is type(module) and loaded.name == "head"
    assert_close(loaded.state_dict(), module.state_dict())


def test_the_class_passed_in_is_not_altered():
    assert not hasattr(nn.Linear(1, 1), "name")
    with pytest.raises(RuntimeError):
        nn.Linear(2, 2)(torch.ones(3))
    assert list(inspect.signature(NamedLinear).parameters)[-2:] == ["dtype", "name"]
    module, x = OldStyle(), torch.ones(2)
    assert_close(module(x), 2 * nn.functional.linear(x, module.weight, module.bias))


def test_a_subclass_may_choose_the_default_name():
    @localized_module
    class Fixed(Block):
        def __init__(self):
            super().__init__(name="fixed")

    assert (Fixed().name, Fixed(name="other").name) == ("fixed", "other")


def test_the_note_follows_the_cause():
    model = nn.Sequential(Block(name="first"))
    assert "'0.fc' (Linear)" in notes(failure(model, lambda: model(torch.ones(7)), localize))[0]


@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("full"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        KeyboardInterrupt(),
    ],
)
def test_what_passes_unchanged(error):
    with pytest.raises(type(error)) as caught:
        localized_module(Raising)(error)()
    assert caught.value is error


@pytest.mark.parametrize(
    ("finder", "check"),
    [
        ("accelerate.utils.memory", "should_reduce_batch_size"),
        ("lightning.pytorch.utilities.memory", "is_oom_error"),
    ],
)
def test_a_batch_size_finder_decides_as_it_would_without_localized(finder, check):
    retries = getattr(pytest.importorskip(finder), check)
    for message in (
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "XPU out of memory.",
        "MPS backend out of memory (MPS allocated: 8.00 GB)",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear",
        "DefaultCPUAllocator: can't allocate memory",
        "FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::1024",
    ):
        model = localized_module(Raising)(RuntimeError(message))
        with pytest.raises(RuntimeError) as caught, localize(model):
            model()
        assert retries(caught.value) == retries(RuntimeError(message))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = Child(), torch.ones(3, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


def test_misuse():
    class TakesName(nn.Module):
        def __init__(self, name):
            super().__init__()

    class SetsName(Block):
        def __init__(self):
            super().__init__()
            self.name = "mine"

    for wrong in (dict, nn.ReLU()):
        with pytest.raises(TypeError, match=r"subclass of nn\.Module"):
            localized_module(wrong)
    with pytest.raises(TypeError, match="use localized_module"):
        localized(nn.Linear)
    with pytest.raises(ValueError, match=r"TakesName\.__init__ already takes `name`"):
        localized_module(TakesName)
    with pytest.raises(RuntimeError, match=r"SetsName already sets \.name"):
        localized_module(SetsName)()
