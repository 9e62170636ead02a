"""Budgets in Serve's local testing mode."""

import asyncio
import threading

import pytest
from ray import serve

import serve_ext


class Model:
    def __init__(self):
        self.cancelled = threading.Event()

    async def __call__(self):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            self.cancelled.set()
            raise

    async def stream(self):
        yield serve_ext.time_left()
        yield await self()

    async def was_cancelled(self):
        return await asyncio.to_thread(self.cancelled.wait, 30)


@pytest.mark.parametrize("how", ["result", "await", "stream"])
@pytest.mark.parametrize("by_option", [True, False])
def test_a_budget_ends_a_call(how, by_option):
    options = serve_ext.options(admission={"timeout_s": 0.5 if by_option else None})
    handle = serve.run(options(serve.deployment(Model)).bind(), _local_testing_mode=True)

    async def awaited():
        await handle.remote()

    with serve_ext.request(timeout_s=None if by_option else 0.5), pytest.raises(TimeoutError):
        if how == "stream":
            chunks = handle.options(stream=True).stream.remote()
            assert 0 <= next(chunks) <= 0.5
            next(chunks)
        asyncio.run(awaited()) if how == "await" else handle.remote().result()
    assert handle.was_cancelled.remote().result()
