"""Two gloo ranks on the loopback device, started once and given one function after another."""

import contextlib
import datetime
import os
import queue
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from tests.helpers.backward_thread import backward_on_thread

WORLD = 2
TIMEOUT = 180


def serve(rank, store, jobs, results, on_thread):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=TIMEOUT / 2)
    dist.init_process_group("gloo", f"file://{store}", limit, WORLD, rank)
    while True:
        function, args = jobs.get()
        try:
            torch.manual_seed(0)
            thread = backward_on_thread() if on_thread else contextlib.nullcontext()
            with warnings.catch_warnings(), thread:
                warnings.filterwarnings("error", "No active|The (injected )?losses|The weight")
                function(rank, *args)
            results.put(None)
        except BaseException:
            results.put(f"rank {rank}:\n{traceback.format_exc()}")


class Ranks:
    def __init__(self, folders, on_thread=False):
        self.on_thread = on_thread
        self.folders = folders
        self.processes = []

    def start(self):
        spawn = mp.get_context("spawn")
        store = self.folders.mktemp("ranks") / "store"
        self.jobs, self.results = [spawn.Queue() for _ in range(WORLD)], spawn.Queue()
        for rank, jobs in enumerate(self.jobs):
            args = (rank, store, jobs, self.results, self.on_thread)
            self.processes.append(spawn.Process(target=serve, args=args, daemon=True))
            self.processes[-1].start()

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.join()

    def result(self):
        for _ in range(TIMEOUT):
            try:
                return self.results.get(timeout=1)
            except queue.Empty:
                if not all(process.is_alive() for process in self.processes):
                    return f"A rank died: {[process.exitcode for process in self.processes]}"
        return "A rank timed out."

    def __call__(self, function, *args):
        """Run `function(rank, *args)` on each rank. A failure restarts them."""
        if not self.processes:
            self.start()
        for jobs in self.jobs:
            jobs.put((function, args))
        for _ in range(WORLD):
            if (failure := self.result()) is not None:
                self.stop()
                pytest.fail(failure, pytrace=False)
