"""Each message gives advice that its reader can follow, and a correct program gets none."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import torchextractx as tx
from tests.models import WIDTH, Layer, batch


def mean(module, args, output):
    return output.mean()


def test_a_tapped_loss_without_gradients_needs_no_context():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    tx.tap(model, "0", losses={"z": mean})
    update_bn([batch()], AveragedModel(model))
    with pytest.warns(UserWarning, match="No active ExtraContext"):
        model(batch())


def gan():
    model = nn.ModuleList([nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)])
    tx.tap(model, "0", losses={"aux_g": mean})
    tx.tap(model, "1", losses={"aux_d": mean})
    return model


def train(model, parts, weights):
    with tx.ExtraContext(model) as ctx:
        for part in parts:
            (part(batch()).sum() + ctx.pop_loss(weights, within=part)).backward()


def test_one_dict_of_weights_serves_two_networks():
    weights = {"aux_g": 0.1, "aux_d": 0.2}
    together, apart = gan(), gan()
    train(together, together, weights)
    for part in apart:
        train(apart, [part], weights)
    assert all(part.weight.grad is not None for part in (*together, *apart))


def test_a_weight_that_no_network_uses_is_still_reported():
    model = gan()
    with pytest.warns(UserWarning, match="'sparsity' matches no recorded loss") as caught:
        train(model, model, {"sparsity": 0.1, "aux_d": 0.2})
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"'aux_gg' matches no recorded loss.*'aux_g'"):
        train(model, model, {"aux_gg": 0.1, "aux_d": 0.2})


@pytest.mark.parametrize(
    ("op", "second", "advice"),
    [
        ("cat", (1, 1, 4), "Use op='list', or"),
        ("stack", (1, 1, 4), "Use op='list', or"),
        ("stack", (2, 7, 4), "Use op='cat' or op='list', or"),
    ],
)
def test_shapes_that_differ_get_an_op_that_fits(op, second, advice):
    model = nn.Identity()
    with tx.ExtraContext(model), pytest.raises(ValueError, match=advice):
        for shape in ((1, 7, 4), second):
            tx.add_output(model, "h", torch.ones(shape), op)


def test_grad_cam_on_a_model_with_losses_is_told_a_way_that_keeps_its_gradients():
    model = nn.Sequential(Layer())
    tx.tap(model, "0.mix", gradients="h")

    def grad_cam(**options):
        with tx.ExtraContext(model, **options) as ctx:
            model(batch()).sum().backward()
            return ctx.get_gradients()["h"]

    with pytest.warns(UserWarning, match=r"ignore='loss/\*'") as caught:
        grad_cam()
    assert "no_grad" not in str(caught[0].message)
    assert len(grad_cam(ignore="loss/*")) == 1


@pytest.mark.parametrize("records", ["itself", "by a tap"])
def test_a_module_outside_the_open_model_is_not_told_to_open_a_context(records):
    model, other = nn.Sequential(), Layer() if records == "itself" else nn.Identity()
    if records == "by a tap":
        tx.tap(other, "", losses={"aux": mean})
    with pytest.warns(UserWarning, match="open on a Sequential") as caught, tx.ExtraContext(model):
        other(batch())
    assert not any("with ExtraContext" in str(warning.message) for warning in caught)
    with tx.ExtraContext(nn.ModuleList([model, other])) as ctx:
        other(batch())
        assert list(ctx.get_losses()) == ["aux"]
