"""How the handlers of admitted requests are started, and how their own time is measured."""

import asyncio
import threading
from functools import partial

import anyio
import pytest

from serve_ext._replica.handler_loop import HandlerLoop
from serve_ext._replica.served import Admitted, Served
from tests.unit.helpers import on_a_real_loop


@pytest.fixture
def clock(mocker):
    return mocker.patch("serve_ext._clock.now", return_value=0.0)


@on_a_real_loop
async def test_handlers_that_block_start_one_turn_apart_and_can_be_given_back_meanwhile(clock):
    loop, requests, ran = HandlerLoop(), [Served() for _ in range(64)], []

    async def handler(number):
        clock.return_value += 0.3
        ran.append(number)

    calls = (loop.call(each, Admitted(1), partial(handler, n)) for n, each in enumerate(requests))
    outcomes = asyncio.gather(*calls, return_exceptions=True)
    while len(ran) < 3:
        await asyncio.sleep(0)
    returned = [number for number, each in enumerate(requests) if each.advance("returned")]
    await outcomes
    assert (ran, returned) == ([0, 1, 2], [*range(3, 64)])


@on_a_real_loop
async def test_quick_handlers_all_start_in_one_turn(clock):
    loop, ran = HandlerLoop(), []

    async def handler():
        ran.append(None)

    calls = asyncio.gather(*(loop.call(Served(), Admitted(1), handler) for _ in range(64)))
    await asyncio.sleep(0)
    assert len(ran) == 64
    await calls


@on_a_real_loop
async def test_only_a_handlers_own_steps_count_as_its_time_on_the_loop(clock):
    async def chunks():
        for seconds in 0.25, 0.5:
            clock.return_value += seconds
            asyncio.get_running_loop().call_soon(setattr, clock, "return_value", clock() + 7)
            await asyncio.sleep(0)
            yield seconds

    relayed = HandlerLoop().relay(Served(), admitted := Admitted(1), chunks())
    assert (sum([each async for each in relayed]), admitted.loop_s) == (0.75, 0.75)


@on_a_real_loop
async def test_threads_count_by_the_share_of_them_that_is_in_use(clock):
    anyio.to_thread.current_default_thread_limiter().total_tokens = 5
    loop, together = HandlerLoop(), threading.Barrier(2, lambda: setattr(clock, "return_value", 10))
    handler = partial(anyio.to_thread.run_sync, together.wait)
    await asyncio.gather(*(loop.call(Served(), Admitted(1), handler) for _ in range(2)))
    assert loop.threads_s == pytest.approx(10 * 2 / 5)
