"""Contexts and pauses that overlap in time, as those of threads and generators do."""

import itertools
import sys

import pytest
import torch
from torch import nn

import torchextractx as tx
from tests.models import is_unbound


def test_a_context_that_opens_while_another_closes_is_refused_or_keeps_the_model():
    """At each line of the exit in turn, a trace function does what another thread could."""
    layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True).eval()
    tx.tap(layer, "linear1", outputs="h")
    opened = 0
    for line in itertools.count():
        lines, second = itertools.count(), []

        def switch(frame, event, argument, lines=lines, line=line, second=second):
            if next(lines) == line:
                try:
                    second.append(tx.ExtraContext(layer).__enter__())
                except ValueError:
                    second.append(None)
            return switch

        with tx.ExtraContext(layer):
            sys.settrace(switch)
        sys.settrace(None)
        if not second:
            break
        if second[0] is not None:
            with torch.no_grad():
                layer(torch.ones(1, 2, 4))  # its fused path would bypass the tap
            assert "h" in second[0].get_outputs()
            second[0].__exit__(None, None, None)
            opened += 1
        assert is_unbound(layer) and layer.activation_relu_or_gelu == 1
    assert 0 < opened < line


SCOPES = {"whole": (), "first": (0,), "both": (0, 1)}


@pytest.mark.parametrize("scopes", [*itertools.product(SCOPES, repeat=2), ("whole",) * 3], ids=str)
def test_pauses_end_in_any_order(scopes):
    model = nn.Sequential(nn.Identity(), nn.Identity())
    tx.tap(model, nn.Identity, outputs="h")
    for order in itertools.permutations(range(len(scopes))):
        with tx.ExtraContext(model) as ctx:
            pauses = {i: ctx.paused(*[model[n] for n in SCOPES[s]]) for i, s in enumerate(scopes)}
            for pause in pauses.values():
                pause.__enter__()
            for index in order:
                pauses.pop(index).__exit__(None, None, None)
                paused = {n for i in pauses for n in SCOPES[scopes[i]] or (0, 1)}
                model(torch.ones(1))
                ctx.add_output("own", torch.ones(1))
                expected = {f"{n}/h" for n in {0, 1} - paused}
                expected |= set() if "whole" in [scopes[i] for i in pauses] else {"own"}
                assert set(ctx.pop_outputs(by_module=True)) == expected


def test_one_pause_cannot_be_entered_twice():
    with tx.ExtraContext(nn.Identity()) as ctx:
        pause = ctx.paused()
        with pause, pytest.raises(ValueError, match="already open"):
            pause.__enter__()
        ctx.add_metric("m", 1.0)
        assert ctx.get_metrics() == {"m": 1}
