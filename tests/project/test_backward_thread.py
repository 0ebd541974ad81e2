"""What `--backward-on-thread` does."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.helpers.backward_thread import backward_on_thread


@pytest.fixture(autouse=True)
def on_thread():
    with backward_on_thread():
        yield


@pytest.mark.parametrize("start", ["Tensor.backward", "backward", "grad"])
def test_hooks_run_on_another_thread(start):
    x, threads = torch.tensor(3.0, requires_grad=True), []
    y = x.square()
    y.register_hook(lambda _: threads.append(threading.current_thread()))
    if start == "grad":
        (x.grad,) = torch.autograd.grad(y, x)
    else:
        y.backward() if start == "Tensor.backward" else torch.autograd.backward(y)
    assert x.grad == 6 and len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_nested_backward_stays_on_the_worker():
    x, threads = torch.tensor(3.0, requires_grad=True), []

    def body(x):
        y = x.square()
        if y.requires_grad:
            threads.append(threading.current_thread())
            y.register_hook(lambda _: threads.append(threading.current_thread()))
        return y

    checkpoint(body, x, use_reentrant=True).backward()
    assert x.grad == 6 and threads[0] is threads[1] is not threading.current_thread()


def test_an_error_reaches_the_caller():
    y = torch.ones((), requires_grad=True).square()
    y.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.backward()


def test_transforms_still_work():
    assert torch.func.grad(torch.square)(torch.tensor(3.0)) == 6
