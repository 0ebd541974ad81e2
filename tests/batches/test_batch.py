from collections import defaultdict

import pytest
import torch

from torchextractx._batches.batch import get_data_from_batch_or_outputs as get


def test_outputs_win_even_with_none():
    assert get("x", {"x": 1}, {"x": None}) is None
    assert get("x", {"x": 1}, {"y": 2}) == 1


def test_an_iterable_gives_a_list():
    assert get((key for key in "yx"), {"x": 1}, {"y": 2}) == [2, 1]
    assert get(["x"], {"x": 1}) == [1]
    assert get([], {}) == []


@pytest.mark.parametrize("other", [None, torch.ones(2), ["x"], "x"])
def test_what_is_no_mapping_is_skipped(other):
    assert get("x", {"x": 1}, other) == 1
    assert get("x", other, {"x": 2}) == 2


def test_a_missing_key_lists_both_key_sets_and_invents_nothing():
    batch = defaultdict(list, image=1)
    with pytest.raises(ValueError, match=r"^Plotter.*'label'.*\['loss'\].*\['image'\]"):
        get(["image", "label"], batch, {"loss": 0}, caller_name="Plotter")
    assert list(batch) == ["image"]
    with pytest.raises(ValueError, match=r"^Callback.*a tuple is no mapping"):
        get("x", (1, 2))


def test_a_bad_key():
    with pytest.raises(TypeError, match=r"^Callback: key must be a string"):
        get(0, {0: 1})
