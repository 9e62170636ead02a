"""Load generators. Each is bounded in time, and measures only what ends after the warm-up."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

# Sends request number n.
Send = Callable[[int], Awaitable[Any]]


@dataclass
class Result:
    seconds: float
    latencies: list[float] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    def percentile_ms(self, percent: int) -> float:
        if len(self.latencies) < 2:
            return self.seconds * 1000
        return statistics.quantiles(self.latencies, n=100, method="inclusive")[percent - 1] * 1000


async def closed_loop(send: Send, clients: int, seconds: float, warm_up_s: float = 2) -> Result:
    """The rate is taken from answer to answer, so that it matters little where a batch ends."""
    result, numbers = Result(seconds), itertools.count()
    since = time.monotonic()
    begin = since + warm_up_s

    async def client() -> None:
        nonlocal since
        while (start := time.monotonic()) < begin + seconds:
            answer = await send(next(numbers))
            if (now := time.monotonic()) < begin:
                since = now
            elif now < begin + seconds:
                result.latencies.append(now - start)
                result.answers.append(answer)
                result.seconds = now - since

    await _finish([asyncio.create_task(client()) for _ in range(clients)], warm_up_s + seconds)
    return result


async def fixed_rate(
    send: Send,
    rate: float,
    seconds: float,
    warm_up_s: float = 0,
    grace_s: float = 2,
    burst: int = 1,
) -> Result:
    """It counts the requests that are due in its time, and lasts until their last answer.

    One that is unanswered at the end counts with the time that it had waited by then.
    """
    result, begin = Result(seconds), time.monotonic() + warm_up_s

    async def request(number: int, due: float) -> None:
        try:
            answer = await send(number)
            if due >= begin:
                result.answers.append(answer)
                result.seconds = max(result.seconds, time.monotonic() - begin)
        finally:
            if due >= begin:
                result.latencies.append(time.monotonic() - due)

    # At random moments, as independent users send them, but the same ones in every run.
    chance, span_s, tasks = random.Random(0), warm_up_s + seconds, []
    starts = [chance.uniform(0, span_s) for _ in range(int(rate * span_s / burst))]
    for number, at in enumerate(sorted(starts * burst)):
        due = begin - warm_up_s + at
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(request(number, due)))
    await _finish(tasks, grace_s)
    return result


async def _finish(tasks: list[asyncio.Task], timeout_s: float) -> None:
    done, pending = await asyncio.wait(tasks, timeout=timeout_s)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


def session(**how: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **how)


@asynccontextmanager
async def http(url: str, body: Callable[[int], Any] = int, **how: Any) -> AsyncIterator[Send]:
    async with session(**how) as client:

        async def send(number: int) -> Any:
            async with client.post(url, json=body(number)) as response:
                response.raise_for_status()
                return await response.json(content_type=None)

        yield send


def over_http(
    url: str, body: Callable[[int], Any] = int, load: Any = closed_loop, **how: Any
) -> Result:
    async def run() -> Result:
        async with http(url, body) as send:
            return await load(send, **how)

    return asyncio.run(run())


def by_handle(handle: Any, body: Callable[[int], Any] = int) -> Send:
    async def send(number: int) -> Any:
        return await handle.remote(body(number))

    return send
