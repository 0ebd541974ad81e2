"""How a block binds to the modules of a model, and releases them."""

import copy
import gc
import io
import linecache
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn, tensor

import torchextractx as tx
from tests.models import Layer, Stack, batch, is_unbound, needs_torchscript, plain


def test_the_block_binds_and_releases():
    model, value = Stack(), torch.ones(3)
    with tx.ExtraContext(model) as ctx:
        assert all(tx.get_context(m) is ctx and m.extra_context is ctx for m in model.modules())
        ctx.put("value", value)
        held = weakref.ref(value)
        del value
    assert is_unbound(model)
    assert held() is None
    assert not ctx.active
    calls = [
        ctx.get_losses,
        ctx.get_metrics,
        ctx.get_outputs,
        ctx.summary,
        ctx.clear,
        ctx.__enter__,
    ]
    calls += [lambda: ctx.add_metric("m", 1), lambda: ctx.put("k", 1), lambda: ctx.get("k")]
    for call in [*calls, lambda: ctx.hooks, lambda: ctx.losses, lambda: ctx.add_hook("h", print)]:
        with pytest.raises(ValueError, match="closed"):
            call()


def test_nothing_keeps_the_model_alive():
    model = Stack().eval()
    model(batch())
    with tx.ExtraContext(model) as ctx:
        model(batch())
        assert "k" not in tx.get_context(model)
        ctx.total_loss()
    held = [weakref.ref(module) for module in model.modules()]
    del model, ctx
    gc.collect()
    assert not any(reference() for reference in held)


def test_an_exception_unbinds_and_is_not_followed_by_a_warning():
    model = Stack()
    with pytest.raises(ZeroDivisionError), tx.ExtraContext(model):
        model(batch()).sum().item() / 0
    assert is_unbound(model)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        tx.ExtraContext(Stack)
    with pytest.raises(TypeError, match="logger must be a function"):
        tx.ExtraContext(Stack(), logger="log.txt")
    with pytest.raises(TypeError, match="usually `self`"):
        tx.add_loss("z", tensor(1.0), None)


def test_overlapping_contexts_are_refused_and_bind_nothing():
    model = Stack()
    with tx.ExtraContext(model.layers[1]) as inner, tx.ExtraContext(model.layers[0]) as other:
        with pytest.raises(ValueError, match=r"'layers\.0' \(Layer\) is already bound"):
            tx.ExtraContext(model).__enter__()
        with pytest.raises(ValueError, match="already open"), inner:
            pass
        assert not hasattr(model, "extra_context")
        tx.add_metric(model.layers[1], "m", 1)
        assert (plain(inner.get_metrics()), other.get_metrics()) == ({"m": 1}, {})


def test_a_context_that_could_not_be_entered_keeps_what_it_holds():
    model = Stack()
    ctx = tx.ExtraContext(model)
    ctx["k"] = 1
    with tx.ExtraContext(model), pytest.raises(ValueError, match="already bound"), ctx:
        pass
    with ctx:
        assert tx.get_context(model)["k"] == 1


@pytest.mark.parametrize("where", ["instance", "class", "child"])
def test_a_foreign_attribute_is_left_alone(where):
    occupant = nn.Identity() if where == "child" else "mine"
    last = type("Own", (Layer,), {"extra_context": occupant} if where == "class" else {})()
    if where != "class":
        last.extra_context = occupant
    model = nn.Sequential(Layer(), last)
    with pytest.raises(ValueError, match="rename the attribute"), tx.ExtraContext(model):
        pass
    assert last.extra_context is occupant
    assert is_unbound(model[0])


def test_an_interrupt_at_any_line_of_entry_or_exit_lets_the_next_context_open():
    model = Stack(1)

    def interrupted_at(target):
        seen = 0

        def trace(frame, event, _):
            nonlocal seen
            if not frame.f_globals["__name__"].startswith("torchextractx"):
                return None
            # Python checks for no signal on a `try:` line.
            opening = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() == "try:"
            seen += event == "line" and not opening
            if seen == target:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            with tx.ExtraContext(model):
                pass
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
        return False

    line = 1
    while interrupted_at(line):
        with tx.ExtraContext(model) as ctx:
            assert tx.get_context(model.layers[0].mix) is ctx
        assert is_unbound(model)
        line += 1
    assert line > 50


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_a_torchscript_child():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(6, 6))), Layer())
    for _ in range(2):
        with tx.ExtraContext(model) as ctx:
            model(batch())
            assert list(ctx.get_losses(by_module=True)) == ["1/aux"]
    assert is_unbound(model)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"torchextractx" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        through_torch_save,
        lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    ],
)
def test_a_copy_made_in_the_block_is_unbound(duplicate):
    model = Stack()
    with tx.ExtraContext(model) as ctx:
        model(batch())
        twin = duplicate(model)
        assert not any(tx.get_context(module).active for module in twin.modules())
        with tx.ExtraContext(twin) as fresh:
            assert fresh.get_losses() == {}
        assert len(ctx.losses["aux"]) == 2


def test_a_shallow_copy_can_be_bound_after_the_block():
    model = nn.Identity()
    with tx.ExtraContext(model):
        twin = copy.copy(model)
    assert not tx.get_context(twin).active
    with tx.ExtraContext(twin) as ctx:
        assert tx.get_context(twin) is ctx


def test_paths():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    shared = Layer()
    model = nn.ModuleDict({"a": shared, "b": nn.DataParallel(nn.Sequential(shared))})
    model["c"] = CheckpointWrapper(Layer(), checkpoint_fn=lambda f, *a, **k: f(*a, **k))
    model["module"] = nn.Identity()
    with tx.ExtraContext(model) as ctx:
        assert ctx.get_module_prefixes(model) == [""]
        assert ctx.get_module_prefixes(shared.mix) == ["a.mix", "b.0.mix"]
        assert ctx.get_module_prefixes(model["c"].mix) == ["c.mix"]
        assert ctx.get_module_prefixes(model["module"]) == ["module"]
        assert ctx.get_module_prefixes(Layer()) == []
    assert is_unbound(model)
