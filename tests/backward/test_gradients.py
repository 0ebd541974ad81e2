"""The four per-sample statistics against a per-sample autograd loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchextractx as tx
from torchextractx.backward import BatchGrad, BatchL2Grad, _formulas, _samples, extend, extensions

from .oracle import Net, assert_matches, check, everything, loop, sample_losses


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def mlp():
    return nn.Sequential(nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))


DIRECT = {
    "linear": (lambda: nn.Linear(3, 2), (3,)),
    "linear-short": (lambda: nn.Linear(6, 5, bias=False), (2, 2, 6)),
    "linear-long": (lambda: nn.Linear(3, 2), (9, 3)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (4, 11)),
    "conv1d-circular": (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular"), (2, 6)),
    "conv2d": (lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2), (4, 7, 8)),
    "conv2d-same": (lambda: nn.Conv2d(2, 3, 4, padding="same", padding_mode="reflect"), (2, 6, 5)),
    "layer-norm": (lambda: nn.LayerNorm((2, 3)), (4, 2, 3)),
    "in-place-relu": (mlp, (3,)),
    "in-place-relu-on-a-view": (mlp, (4, 3)),
    "called-twice": (lambda: Net(lambda m, x: m.fc(m.fc(x).tanh()), fc=nn.Linear(3, 3)), (3,)),
    "keyword-input": (lambda: Net(lambda m, x: m.fc(input=x), fc=nn.Linear(3, 3)), (3,)),
}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", DIRECT)
def test_direct_formulas(name, chunked, monkeypatch):
    monkeypatch.delattr(torch.func, "functional_call")  # these layers are never run again
    if chunked:
        monkeypatch.setattr(_samples, "_CHUNK_ELEMENTS", 13)
        monkeypatch.setattr(_formulas, "_PATCH_ELEMENTS", 13)
    build, shape = DIRECT[name]
    check(build(), torch.randn(5, *shape))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.sin())


class Standardized(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


def two_outputs(m, x):
    hidden = x * m.w
    return hidden, (hidden * m.w).tanh()


def with_class_token(m, x):
    return m.body(torch.cat([m.token.expand(len(x), 1, 3), x], 1)).cumsum(1)


def recurrent(m, x):
    output, (hidden, _) = m.rnn(x if m.rnn.batch_first else x.transpose(0, 1))
    return m.head(hidden[-1]) + output.sum(int(m.rnn.batch_first))


GENERIC = {
    "linear-subclass": (lambda: nn.Sequential(Doubled(3, 2), nn.ReLU(inplace=True)), (4, 3)),
    "conv-subclass": (lambda: Standardized(2, 3, 2), (2, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2), (2, 3, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 3, 2), (2, 4)),
    "group-norm": (lambda: nn.GroupNorm(2, 4), (4, 3)),
    "batch-norm-eval": (lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3)).eval(), (3,)),
    "scalar": (lambda: Net(lambda m, x: x * m.w, w=parameter()), (3,)),
    "two-outputs": (lambda: Net(two_outputs, w=parameter(3)), (3,)),
    "unused-output": (
        lambda: Net(lambda m, x: m.inner(x)[0], inner=Net(two_outputs, w=parameter(3))),
        (3,),
    ),
    "own-and-children": (lambda: Net(with_class_token, token=parameter(3), body=mlp()), (2, 3)),
    "dropout": (
        lambda: Net(lambda m, x: m.drop(x * m.w), w=parameter(8), drop=nn.Dropout()),
        (8,),
    ),
    "control-flow": (
        lambda: Net(lambda m, x: x * m.w if x.abs().sum() > 0 else x, w=parameter(3)),
        (3,),
    ),
    "changes-its-input": (
        lambda: nn.Sequential(nn.Linear(3, 3), Net(lambda m, x: x.add_(m.w).sin(), w=parameter(3))),
        (3,),
    ),
    "parameter-list": (
        lambda: Net(lambda m, x: x * m.ws[0] + m.ws[1], ws=nn.ParameterList([*torch.randn(2, 3)])),
        (3,),
    ),
    "parametrized": (lambda: parametrizations.spectral_norm(nn.Linear(3, 4)), (3,)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (3, 4)),
    "lstm": (
        lambda: Net(recurrent, rnn=nn.LSTM(3, 2, 2, batch_first=True), head=nn.Linear(2, 2)),
        (4, 3),
    ),
    "lstm-time-major": (lambda: Net(recurrent, rnn=nn.LSTM(3, 2), head=nn.Linear(2, 2)), (4, 3)),
}


NO_RNN = pytest.mark.not_simulated("fused RNN cells")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[NO_RNN] * ("lstm" in n)) for n in GENERIC])
def test_any_module_with_parameters(name):
    build, shape = GENERIC[name]
    check(build(), torch.randn(5, *shape))


def test_an_ordinary_module_is_run_again_only_once_and_keeps_its_attributes():
    calls = []

    def forward(m, x):
        calls.append(len(x))
        m.last = x
        m.steps += 1
        return x * m.w

    model, x = extend(Net(forward, w=parameter(3))), torch.randn(5, 3)
    model.register_buffer("steps", torch.zeros(()))
    model.register_forward_hook(lambda *_: calls.append("hook"))
    with extensions(BatchGrad()):
        model(x).sum().backward()
    assert calls == [5, "hook", 1]
    assert model.last is x and model.steps == 1
    assert_close(model.w.grad_batch, x)


def test_a_shared_argument_as_long_as_the_batch():
    check(
        Net(lambda m, x, mix: (x * m.w) @ mix, w=parameter(4)),
        torch.randn(4, 4),
        mix=torch.randn(4, 4),
    )


def test_complex_parameters():
    check(nn.Linear(3, 2, dtype=torch.complex128), torch.randn(4, 3, dtype=torch.complex128))


def test_a_pruned_layer():
    model, twin, x = mlp(), mlp(), torch.randn(4, 3)
    twin.load_state_dict(model.state_dict())
    for one in (extend(model), twin):
        prune.l1_unstructured(one[0], "weight", 0.5)
    with everything():
        sample_losses(model(x)).sum().backward()
    assert_matches(model, loop(twin, sample_losses(twin(x))))


@pytest.mark.parametrize("prepend", [False, True])
def test_hooks_that_change_inputs_and_outputs(prepend):
    model = extend(mlp())
    model[0].register_forward_pre_hook(lambda m, args: args[0].cos())
    model[0].register_forward_hook(lambda m, args, output: output * 3, prepend=prepend)
    check(model, torch.randn(4, 3))


SPARSE = pytest.param({"sparse": True}, marks=pytest.mark.not_simulated("sparse tensors"))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, SPARSE])
@pytest.mark.parametrize("shape", [(5,), (5, 6)])
def test_embedding(options, shape):
    check(nn.Embedding(4, 3, **options), torch.randint(4, shape))


def tied_language_model(words, width):
    model = nn.Sequential(nn.Embedding(words, width), nn.Tanh(), nn.Linear(width, words))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("length", [2, 9])
def test_tied_weights(length):
    check(tied_language_model(6, 4), torch.randint(6, (5, length)))


def test_gpt2_needs_a_row_of_positions_for_each_sample():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 4, "vocab_size": 9, "n_positions": 5}
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    model = Net(lambda m, ids, **kwargs: m.gpt2(ids, **kwargs).logits, gpt2=gpt2)
    ids = torch.randint(9, (3, 5))
    check(model, ids, position_ids=torch.arange(5).expand_as(ids))
    with extensions(BatchGrad()), pytest.raises(RuntimeError, match=r"wpe.*expand"):
        model(ids).sum().backward()


def test_a_weight_tied_between_a_parent_and_its_child():
    model = Net(lambda m, x: m.fc(x).tanh() @ m.w, fc=nn.Linear(3, 3))
    model.w = model.fc.weight
    check(model, torch.randn(4, 3))


def test_frozen_parameters_get_nothing_until_they_thaw():
    model, x = mlp(), torch.randn(1, 3)
    model[0].weight.requires_grad_(False)
    check(model, x)
    assert not hasattr(model[0].weight, "grad_batch")
    model.requires_grad_().zero_grad()
    check(model, x)


@pytest.mark.filterwarnings("ignore:Lazy modules are a new feature")
def test_lazy_layers():
    model, x = extend(nn.Sequential(nn.LazyLinear(2))), torch.randn(4, 3)
    with extensions(BatchGrad()):
        model(x).sum().backward()
    assert_close(model[0].weight.grad_batch, x[:, None].expand(4, 2, 3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def forward(m, x):
        return checkpoint(m.body, m.first(x), use_reentrant=reentrant and m.extended)

    body = nn.Sequential(Doubled(3, 3), mlp())
    model, x = Net(forward, first=nn.Linear(3, 3), body=body, extended=False), torch.randn(4, 3)
    expected = loop(model, sample_losses(model(x)))
    model.extended = True
    with everything():
        sample_losses(extend(model)(x)).sum().backward()
    assert_matches(model, expected)


def test_autocast():
    model = nn.Sequential(mlp(), Doubled(3, 3), nn.LayerNorm(3)).float()
    twin, x = copy.deepcopy(model), torch.randn(4, 3).float()
    with torch.autocast("cpu", torch.bfloat16):
        output, reference = extend(model)(x), twin(x)
    with everything():
        sample_losses(output.float()).sum().backward()
    for name, rows in loop(twin, sample_losses(reference.float())).items():
        found = model.get_parameter(name).grad_batch
        assert found.dtype == torch.float32
        assert (found - rows).norm() < 0.03 * rows.norm()


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_works_like_backward(create_graph):
    model, x = mlp(), torch.randn(4, 3)
    expected = loop(model, sample_losses(model(x)))
    with extensions(BatchGrad()):
        loss = sample_losses(extend(model)(x)).sum()
        torch.autograd.grad(loss, list(model[0].parameters()), create_graph=create_graph)
    assert not model[0].weight.grad_batch.requires_grad and model[0].weight.grad is None
    assert_close(model[0].weight.grad_batch, expected["0.weight"])


def test_a_gradient_that_is_all_rounding_error_raises_no_false_alarm():
    model = extend(nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, eps=1e-12)).float())
    with everything():
        model(torch.randn(8, 4, 500).float()).sin().sum().backward()
    assert model[0].bias.grad_batch.abs().max() < 1e-3


class Recording(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        tx.add_loss(self, "activity", y.square().sum())
        return y


def test_recorded_losses_are_part_of_each_samples_gradient():
    model, x = nn.Sequential(mlp(), Recording(3, 2)), torch.randn(4, 2, 3)
    y = nn.functional.linear(model[0](x), model[1].weight, model[1].bias)
    expected = loop(model, sample_losses(y) + 0.1 * y.square().sum((1, 2)))
    with tx.ExtraContext(extend(model)) as ctx, everything():
        (sample_losses(model(x)).sum() + 0.1 * ctx.get_losses()["activity"]).backward()
        assert len(ctx.losses["activity"]) == 1
    assert_matches(model, expected)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("case", ["vectors", "sequences", "tied"])
def test_batch_l2_of_a_linear_builds_no_per_sample_gradients(case):
    model, x = nn.Linear(64, 64), torch.randn((8, 64) if case == "vectors" else (8, 3, 64))
    if case == "tied":
        model, x = tied_language_model(64, 64), torch.randint(64, (8, 3))
    loss = extend(model)(x).square().sum()
    with extensions(BatchL2Grad()), LargestTensor() as largest:
        loss.backward()
    assert largest.elements == 64 * 64
    assert next(model.parameters()).batch_l2.shape == (8,)
