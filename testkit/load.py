"""Measures a server under load. Each run is bounded in time, and leaves out its warm-up."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from serve_ext._load import loops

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
    result = Result(seconds)
    since = time.monotonic()
    begin = since + warm_up_s

    async def request(number: int, start: float) -> None:
        nonlocal since
        answer = await send(number)
        if (now := time.monotonic()) < begin:
            since = now
        elif now < begin + seconds:
            result.latencies.append(now - start)
            result.answers.append(answer)
            result.seconds = now - since

    await loops.closed_loop(
        request, clients, lambda _: time.monotonic() < begin + seconds, warm_up_s + seconds
    )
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

    span_s = warm_up_s + seconds
    moments = loops.random_moments(int(rate * span_s / burst), span_s)
    await loops.open_loop(request, sorted(moments * burst), patience_s=grace_s)
    return result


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
