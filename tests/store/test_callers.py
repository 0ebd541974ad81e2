"""Which threads and tasks work for a block."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchextractx as tx
from tests.models import Script, Stack, batch, check_step, is_unbound, with_twin

USES = {
    "add_loss": lambda self, x: tx.add_loss(self, "z", x.sum()),
    "chained": lambda self, x: tx.get_context(self).add_metric("z", x.sum()),
    "put": lambda self, x: tx.get_context(self).put("k", 2),
    "attribute get": lambda self, x: self.extra_context["k"],
    "attribute add": lambda self, x: self.extra_context.add_metric("z", x.sum()),
}


@pytest.mark.parametrize("body", USES.values(), ids=USES)
def test_a_forward_from_another_thread_is_refused_before_it_reads_or_records(body):
    model = Script(body)
    with ThreadPoolExecutor(1) as pool, tx.ExtraContext(model) as ctx:
        ctx["k"] = 1
        with pytest.raises(RuntimeError, match=r"Another thread or task.*copy_context"):
            pool.submit(model, batch()).result()
        assert (ctx["k"], ctx.get_losses(), ctx.get_metrics()) == (1, {}, {})


def test_another_task_is_refused_and_one_started_in_the_block_is_not():
    model = Stack()

    async def forward():
        return model(batch())

    async def main():
        earlier = asyncio.ensure_future(forward())
        with tx.ExtraContext(model) as ctx:
            with pytest.raises(RuntimeError, match="Another thread or task"):
                await earlier
            await asyncio.gather(forward(), asyncio.to_thread(model, batch()))
            assert len(ctx.losses["aux"]) == 4

    asyncio.run(main())
    assert is_unbound(model)


def test_a_worker_in_a_copy_of_the_variables_trains_exactly():
    model, twin = with_twin(Stack())
    with ThreadPoolExecutor(1) as pool:
        check_step(
            model, twin, lambda x: pool.submit(contextvars.copy_context().run, model, x).result()
        )


def test_a_generator_takes_its_block_to_another_thread():
    def stream(model, x):
        with tx.ExtraContext(model) as ctx:
            for _ in range(2):
                model(x)
                yield len(ctx.losses["aux"])

    counts = stream(Stack(), batch())
    assert next(counts) == 2
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, counts).result() == [4]


def test_a_thread_that_is_handed_the_context_may_record():
    with ThreadPoolExecutor(1) as pool, tx.ExtraContext(Stack()) as ctx:
        pool.submit(ctx.add_metric, "m", 2.0).result()
        assert ctx.get_metrics() == {"m": 2}
