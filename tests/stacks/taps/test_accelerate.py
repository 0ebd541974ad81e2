"""Taps and injections before and after accelerate changes the model."""

import pytest
import torch

import torchextractx as tx
from tests.helpers.attach import check_against_hooks, energy, foreign_model, hooked
from tests.models import Script, batch, close, gradients, with_twin

accelerate = pytest.importorskip("accelerate")

each_order = pytest.mark.parametrize("ours_first", [True, False])


@each_order
def test_offloading(ours_first):
    (model, twin), x = with_twin(foreign_model()), batch()
    handle = tx.tap(model, "*.inner", outputs="h") if ours_first else None
    accelerate.cpu_offload(model, torch.device("cpu"))
    seen = hooked(twin, ["0.inner", "1.inner"])
    twin(x)
    with handle or tx.tap(model, "*.inner", outputs="h"):
        for _ in range(2):
            with tx.ExtraContext(model) as ctx:
                model(x)
                close(ctx.get_outputs()["h"], torch.stack(seen))
            close(tx.extract(model, "1.inner")(x), {"1.inner": seen[1]})
            accelerate.hooks.remove_hook_from_module(model, recurse=True)
    with tx.ExtraContext(model) as ctx:
        close(model(x), twin(x))
        assert ctx.get_outputs() == {}


@each_order
def test_an_injection_beside_a_device_hook(ours_first):
    (model, twin), x = with_twin(foreign_model()), batch()

    def ours():
        tx.tap(model, "0", losses={"e": energy})
        tx.inject_losses(model[0])

    def theirs():
        accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook("cpu"))

    for step in (ours, theirs) if ours_first else (theirs, ours):
        step()
    for _ in range(2):
        model.zero_grad()
        twin.zero_grad()
        with tx.ExtraContext(model):
            model(x).sum().backward()
        (twin(x).sum() + twin[0](x).square().mean()).backward()
        close(gradients(model), gradients(twin))
        accelerate.hooks.remove_hook_from_module(model[0])


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@each_order
def test_mixed_precision(accelerator, ours_first):
    (model, twin), paths = with_twin(foreign_model()), ["", "0"]
    handle = tx.tap(model, paths, losses={"e": energy}) if ours_first else None
    accelerator.prepare(model, twin)
    for _ in range(2):
        with handle or tx.tap(model, paths, losses={"e": energy}):
            check_against_hooks(model, twin, paths)
        handle = None
    with tx.tap(model, paths, losses={"e": energy}):
        for net in (model, twin):
            accelerator.unwrap_model(net, keep_fp32_wrapper=False)
        check_against_hooks(model, twin, paths)


@each_order
def test_an_injection_under_mixed_precision(accelerator, ours_first):
    (model, twin), x = with_twin(foreign_model()), batch()
    tx.tap(model, "0", losses={"e": energy})
    handle = tx.inject_losses(model) if ours_first else None
    accelerator.prepare(model, twin)
    seen = hooked(twin, ["0"])
    with handle or tx.inject_losses(model):
        for _ in range(2):
            with tx.ExtraContext(model):
                model(x).sum().backward()
            (twin(x).sum() + seen[-1].square().mean()).backward()
            close(gradients(model), gradients(twin))
            for net in (model, twin):
                accelerator.unwrap_model(net, keep_fp32_wrapper=False)


@pytest.mark.needs_torch(2, 11)
@each_order
@pytest.mark.parametrize("injected", [True, False])
def test_regional_compilation(ours_first, injected):
    def body(self, x):
        return self.layers[1](self.layers[0](x))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    model, twin = with_twin(Script(body, layers=torch.nn.ModuleList(foreign_model())))
    paths, graphs, x = ["", "layers.0.inner", "layers.1.inner"], [], batch(requires_grad=True)
    if not ours_first:
        model = accelerate.utils.compile_regions(model, backend=backend, fullgraph=True)
    tx.tap(model, paths, losses={"e": energy})
    if injected:
        tx.inject_losses(model)
    if ours_first:
        model = accelerate.utils.compile_regions(model, backend=backend, fullgraph=True)
    if injected:
        model(x).sum().backward()
    else:
        with tx.ExtraContext(model) as ctx:
            (model(x).sum() + ctx.total_loss()).backward()
    seen = hooked(twin, paths)
    (twin(x).sum() + sum(h.square().mean() for h in seen)).backward()
    close(gradients(model), gradients(twin))
    assert len(graphs) == 1


@pytest.mark.parametrize("position", range(3))
def test_a_device_hook_and_mixed_precision_together(accelerator, position):
    def add_hook(net):
        accelerate.hooks.add_hook_to_module(net, accelerate.hooks.AlignDevicesHook("cpu"))

    model, twin = with_twin(foreign_model())
    steps = [add_hook, accelerator.prepare]
    for step in steps:
        step(twin)
    steps.insert(position, lambda net: tx.tap(net, "", losses={"e": energy}))
    for step in steps:
        step(model)
    for _ in range(2):
        check_against_hooks(model, twin, [""])
        for net in (model, twin):
            accelerator.unwrap_model(net, keep_fp32_wrapper=False)


@pytest.mark.parametrize(
    "read",
    [
        lambda module, args, y: module.weight.norm(),
        lambda module, args, y: (args[0] @ module.weight.T).sum(),
        lambda module, args, y: module.weight.norm().item(),
    ],
)
def test_an_offloaded_weight_is_refused_and_the_advice_works(read):
    def aligned(module, args, y):
        with accelerate.utils.align_module_device(module):
            return read(module, args, y)

    (model, twin), x = with_twin(torch.nn.Sequential(torch.nn.Linear(6, 2))), batch()
    accelerate.cpu_offload(model, torch.device("cpu"))
    refusal = pytest.raises(RuntimeError, match=r"offloaded.*align_module_device")
    with refusal, tx.tap(model, "0", metrics={"m": read}), tx.ExtraContext(model):
        model(x)
    with tx.tap(model, "0", metrics={"m": aligned}), tx.ExtraContext(model) as ctx:
        model(x)
        close(ctx.get_metrics()["m"], torch.as_tensor(read(twin[0], (x,), None)))
