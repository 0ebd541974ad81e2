"""Changes to one entry may end in any order, and leave it as it was."""

import itertools

import pytest

from torchextractx._python.patch import replace


@pytest.mark.parametrize("start", [{}, {"key": "old"}])
@pytest.mark.parametrize("values", ["abc", "aaa", "aba"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_latest_open_change_shows(start, values, order):
    holder = dict(start)
    undos = [replace(holder, "key", value) for value in values]
    for count, index in enumerate(order, 1):
        undos[index]()
        undos[index]()
        left = order[count:]
        assert holder == ({"key": values[max(left)]} if left else start)


def test_what_someone_else_has_put_there_stays():
    holder = {"key": "old"}
    undo = replace(holder, "key", "ours")
    holder["key"] = "theirs"
    undo()
    assert holder == {"key": "theirs"}
