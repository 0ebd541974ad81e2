"""Backward passes on a worker thread, for `pytest --backward-on-thread`.

On a GPU, autograd runs backward on a thread of its own while the caller waits. Hooks and
recomputed forwards then see neither the caller's stack nor its Python thread-locals. On the CPU
they see both, which hides mistakes. This module gives the CPU the GPU's behaviour.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd import Variable


def must_stay_on_this_thread():
    """Transforms and modes are thread-local state that torch can hand over and Python cannot."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or not getattr(torch._C, "_is_multithreading_enabled", lambda: True)()
    )


class ThreadedEngine:
    """Wraps the engine that `Tensor.backward`, `autograd.backward` and `autograd.grad` all call."""

    def __init__(self, engine):
        import torch._dynamo  # slow, so only runs that use the option import it

        self.engine = engine
        self.pool = ThreadPoolExecutor(1, "backward")
        self.worker = self.pool.submit(threading.current_thread).result()
        # Compiled code may call backward. Dynamo cannot see into the real engine, nor may it here.
        self.run_backward = torch._dynamo.disable(self.run_on_worker)

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def run_on_worker(self, *args, **kwargs):
        if threading.current_thread() is self.worker or must_stay_on_this_thread():
            return self.engine.run_backward(*args, **kwargs)
        # The pool holds a job for a moment after it ends. Tests check when tensors are freed, so
        # they travel in lists that are emptied.
        calls, results = [(args, kwargs)], []

        def job():
            args, kwargs = calls.pop()
            results.append(self.engine.run_backward(*args, **kwargs))

        self.pool.submit(job).result()  # raises what the job raised
        return results.pop()


@contextlib.contextmanager
def backward_on_thread():
    engine = Variable._execution_engine
    if isinstance(engine, ThreadedEngine):
        yield
        return
    threaded = Variable._execution_engine = ThreadedEngine(engine)
    try:
        yield
    finally:
        Variable._execution_engine = engine
        threaded.pool.shutdown()
