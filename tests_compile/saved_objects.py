"""One of every kind of object that a user can pickle, and the user code that those objects name.

Stored files refer to this module and to `tests.models` by name, so neither may move, and the
classes and functions in them must stay.
"""

import pickle

import torch
from torch import nn

import torchextractx as tx
from tests.models import WIDTH, Stack
from torchextractx import backward

PUBLIC_FUNCTIONS = """
    add_loss add_metric add_output configure_null_context_behavior detach_tensors
    disable_keras_style_api enable_keras_style_api get_context get_data_from_batch_or_outputs
    get_null_context_behavior inject_losses is_keras_style_api_enabled localize localized
    localized_module locate_logging_mixins tap with_extras extract is_recomputing watch
    ExtraContext Extras LocalizedException LoggingMixin NullContext
    fx.lift_extras fx.strip_extras
    backward.extend backward.extensions backward.CTX backward.BackpropExtension
""".split()  # noqa: SIM905


def energy(module, args, output):
    return output.square().mean()


class Logs(nn.Module, tx.LoggingMixin):
    def forward(self, x):
        self.log(x=x, scale=2)
        return x.sin()


class Counts(nn.Module):
    def forward(self, x):
        tx.add_metric(self, "rows", x.shape[0], "sum")
        return x


def doubled(module, args, output):
    return 2 * output


def halved_input(module, args):
    return args[0] / 2


def public(name):
    found = tx
    for part in name.split("."):
        found = getattr(found, part)
    return found


def copy_of(model):
    twin = Stack(1)
    twin.load_state_dict(model.state_dict())
    return twin


def every_kind():
    from torchextractx._tracebacks.notes import Location
    from torchextractx.integrations.lightning import ExtraContextCallback

    model, x, layer = Stack(1), torch.randn(3, WIDTH), Logs()
    tapped, injected = copy_of(model), copy_of(model)
    encoder = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, batch_first=True).eval()
    tx.inject_losses(injected, {"aux": 0.5}, scale=2.0)
    layer.activate_logging()
    layer(torch.tensor([3.0, -5.0]))
    traced = torch.fx.symbolic_trace(model)
    extensions = ("BatchGrad", "BatchL2Grad", "SumGradSquared", "Variance", "GradStats")
    return {
        "x": x,
        "model": model,
        "tapped": tapped,
        "tap handle": tx.tap(tapped, "*.mix", losses={"e": energy}),
        "encoder": encoder,
        "encoder handle": tx.tap(encoder, "linear2", metrics={"e": energy}),
        "injected": injected,
        "layer": layer,
        "traced": traced,
        "traced number": torch.fx.symbolic_trace(Counts()),
        "lifted": tx.fx.lift_extras(traced),
        "wrapped": tx.with_extras(model),
        "extras": tx.with_extras(model)(x)[1],
        "named": tx.localized_module(nn.Linear)(WIDTH, 2, name="head"),
        "errors": [tx.LocalizedException("Exception in head"), Location("Raised in module 'a'")],
        "extended": backward.extend(nn.Sequential(nn.Linear(WIDTH, 2))),
        "extensions": [getattr(backward, name)() for name in extensions],
        "null context": tx.NullContext(),
        "callback": ExtraContextCallback({"aux": 0.5}),
        "public": {name: public(name) for name in PUBLIC_FUNCTIONS},
    }


def kinds_since_0_4():
    model, hooked, x = Stack(1), nn.Sequential(nn.Linear(WIDTH, 2)), torch.randn(3, WIDTH)
    options = {"before": halved_input, "outputs": "h", "gradients": "h", "op": "cat"}
    with tx.ExtraContext(model) as ctx:
        report = ctx.gradient_report(model(x).sum())
        ctx.total_loss()
    return {
        "x": x,
        "model": model,
        "extractor": tx.extract(model, "*.mix"),
        "hooked": hooked,
        "handle": tx.tap(hooked, "0", doubled, **options),
        "report": report,
        "report as text": str(report),
    }


def kinds_since_0_5():
    model, x = Stack(1), torch.randn(3, WIDTH)
    handles = [
        tx.monitor(model, "*.critic", inputs=True),
        tx.tap(model, "layers.0", calls="tanh", losses={"e": energy}, op={"e": "mean"}),
    ]
    with tx.ExtraContext(model) as ctx:
        tx.add_stats(model, "bad", torch.tensor([1.0, torch.nan]))
        (model(x).sum() + ctx.total_loss()).backward()
        stats = ctx.get_stats()
    return {
        "x": x,
        "model": model,
        "handles": handles,
        "stats": stats,
        "stats as text": str(stats),
        "first": stats.first_nonfinite(),
        "by module": tx.with_extras(Stack(1), by_module=True),
        "public": [tx.add_stats, tx.monitor, tx.plot_stats, tx.taps],
    }


def kinds_since_0_6():
    model, x = Stack(1), torch.randn(3, WIDTH)
    other = copy_of(model)
    other.layers[0].mix.bias.data += 1
    report = tx.compare(model, other, lambda m: m(x))
    model.injection = tx.inject_losses(model)
    return {"model": model, "report": report, "table": report.table(), "public": [tx.compare]}


def our_names_in(file):
    """Each `module.name` of the package that loading a file from `torch.save` imports."""
    names = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            if module.split(".")[0] == "torchextractx":
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    stand_in = type(pickle)("listing")
    stand_in.Unpickler, stand_in.load = Listing, pickle.load
    torch.load(file, pickle_module=stand_in, weights_only=False)
    return sorted(names)
