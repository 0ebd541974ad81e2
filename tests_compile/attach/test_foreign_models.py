"""Taps on models from transformers."""

import pytest
import torch

import torchextractx as tx
from tests.helpers.attach import check_container
from tests.models import close, gradients, with_twin

pytestmark = pytest.mark.needs_torch(2, 11)

transformers = pytest.importorskip("transformers")


@pytest.mark.network
def test_hidden_states_and_generation_of_distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    untouched = model.generate(tokens, **options)
    where = ["transformer.drop", "transformer.h.[0-4]", "transformer.ln_f"]
    with tx.tap(model, where, outputs={"hidden": lambda module, args, output: output}):
        with tx.ExtraContext(model) as ctx, torch.no_grad():
            own = model(tokens, output_hidden_states=True).hidden_states
            close(ctx.get_outputs()["hidden"], torch.stack(own), rtol=0, atol=0)
        close(model.generate(tokens, **options), untouched)
    last = tx.tap(model, "transformer.ln_f", outputs={"h": lambda m, args, output: output[:, -1]})
    with last, tx.ExtraContext(model) as ctx:
        close(model.generate(tokens, **options), untouched)
        assert ctx.get_outputs()["h"].shape == (3, 1, 768)


def z_loss(logits):
    return logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled"])
def test_a_z_loss_on_mixtrals_routers(compiler, mode):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation="batched_mm")
    model, twin = with_twin(transformers.MixtralForCausalLM(config))
    tokens = torch.randint(32, (2, 8))
    output = twin(tokens, output_router_logits=True, use_cache=False)
    (output.logits.mean() + sum(map(z_loss, output.router_logits))).backward()

    tx.tap(model, "*.mlp.gate", losses={"z": lambda module, args, output: z_loss(output[0])})
    if mode == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with tx.ExtraContext(model) as ctx:
        logits = (compiler(model) if mode == "compiled" else model)(tokens, use_cache=False).logits
        total = logits.mean() + ctx.total_loss()
    total.backward()
    close(gradients(model), gradients(twin))


each_mode = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


@each_mode
def test_a_model_output(compiler, compiled):
    def pack(y):
        return transformers.modeling_outputs.BaseModelOutput(y, hidden_states=(y,))

    prepare = compiler if compiled else lambda model: model
    check_container(pack, lambda out: (out.last_hidden_state, out["hidden_states"][0]), prepare)


@pytest.fixture
def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model.eval().requires_grad_(False)


@pytest.mark.network
@each_mode
def test_grad_cam_on_resnet50(compiler, resnet, compiled):
    path, image, seen = "resnet.encoder.stages.2", torch.randn(1, 3, 64, 64), []
    stage = resnet.get_submodule(path)
    with stage.register_forward_hook(lambda m, args, y: seen.append(y.requires_grad_())):
        (gradient,) = torch.autograd.grad(resnet(image).logits[0, 281], seen)
    call = compiler(resnet) if compiled else resnet
    with tx.tap(resnet, path, outputs="map", gradients="map"), tx.ExtraContext(resnet) as ctx:
        call(image).logits[0, 281].backward()
        ours = ctx.get_outputs()["map"][0], ctx.get_gradients()["map"][0]

    def cam(features, gradient):
        return (gradient.mean((2, 3), keepdim=True) * features).sum(1)

    assert cam(*ours).any()
    close(cam(*ours), cam(seen[0], gradient))


@pytest.mark.network
@each_mode
def test_multi_scale_features_of_resnet50(compiler, resnet, compiled):
    paths = [f"resnet.encoder.stages.{index}" for index in range(3)]
    image, expected = torch.randn(1, 3, 64, 64), {}
    extractor = tx.extract(resnet, "*.stages.[012]")
    features = (compiler(extractor) if compiled else extractor)(image)
    for path in paths:
        keep = lambda m, args, y, path=path: expected.update({path: y})  # noqa: E731
        resnet.get_submodule(path).register_forward_hook(keep)
    resnet(image)
    close(features, expected)


@pytest.mark.network
@each_mode
def test_patching_and_steering_distilgpt2(compiler, compiled):
    def patch(output, state):
        return torch.where(state["position"], state["clean"], output)

    def steer(output, state):
        return output + state["direction"]

    def plain(edit, state):
        return lambda module, args, output: edit(output, state)

    def ours(edit):
        return lambda module, args, output: edit(output, tx.get_context(module))

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    blocks, call = model.eval().transformer.h, compiler(model) if compiled else model
    france, italy = (torch.tensor([[464, 3139, 286, country, 318]]) for country in (4881, 8031))
    clean = tx.extract(model, "transformer.h.1")(france)["transformer.h.1"].detach()
    tx.tap(model, "transformer.h.1", ours(patch))
    tx.tap(model, "transformer.h.3", ours(steer))
    for index in (2, 3, 4):
        direction = torch.randn(768, requires_grad=True)
        position = (torch.arange(5) == index)[:, None]
        state = {"clean": clean, "position": position, "direction": direction}
        with tx.ExtraContext(model) as ctx:
            for key, value in state.items():
                ctx[key] = value
            logits = call(italy, use_cache=False).logits[0, -1]
        patching = blocks[1].register_forward_hook(plain(patch, state))
        with patching, blocks[3].register_forward_hook(plain(steer, state)):
            expected = model(italy, use_cache=False).logits[0, -1]
        close(logits, expected)
        close(*[torch.autograd.grad(y[6342], direction) for y in (logits, expected)], atol=1e-4)
    assert compiler.count == compiled
