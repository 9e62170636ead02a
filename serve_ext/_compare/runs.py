"""One run of the app under load, and the figures of a side's runs."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from serve_ext._core.averages import percentiles
from serve_ext._load import loops
from serve_ext._load.sender import Answers, Sender
from serve_ext._ray.commands.comparing_rig import Totals

# Before each run is measured, for this share of its time, caches fill and batch sizes are learned.
_WARM_UP = 0.5


class Load(NamedTuple):
    """Requests a second at random moments, or else clients that each send one after another."""

    rate: float | None
    clients: int | None
    seconds: float


class Run(NamedTuple):
    """What ended while a run was being measured."""

    seconds: float
    # Of those that did not fail.
    latencies_s: list[float]
    failed: int
    # The ages of those that had not ended, and had already waited longer than any that had.
    overdue_s: list[float]
    latest_error: str
    cpu_s: float
    # By deployment and function.
    batches: Counter[tuple[str, str]]
    batched: Counter[tuple[str, str]]


async def measure(sender: Sender, load: Load, totals: Callable[[], Totals]) -> Run:
    answers, warm_up_s = Answers(), _WARM_UP * load.seconds
    async with sender.sending(answers) as send:
        if load.rate:
            # The load must outlast the run, however long a replica takes to give its totals.
            seconds = 2 * (warm_up_s + load.seconds)
            moments = loops.random_moments(math.ceil(load.rate * seconds), seconds)
            loop = asyncio.create_task(loops.open_loop(send, moments))
        else:
            loop = asyncio.create_task(loops.closed_loop(send, load.clients or 1, lambda _: True))
        try:
            await asyncio.sleep(warm_up_s)
            before, began_at = await asyncio.to_thread(totals), time.monotonic()
            first = len(answers.latencies_s)
            await asyncio.sleep(load.seconds)
            after, now = await asyncio.to_thread(totals), time.monotonic()
            ended, ages_s = answers.latencies_s[first:], [now - d for d in answers.waiting.values()]
        finally:
            loop.cancel()
            with suppress(asyncio.CancelledError):
                await loop
    served = [each for each in ended if each < math.inf]
    # A stream that has begun is not overdue, however long it goes on.
    longest_s = math.inf if sender.to_first_chunk and served else max(served, default=0)
    batches, batched = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for key, (count, total) in after.batches.items():
        earlier = before.batches.get(key, (0, 0))
        batches[key[1:]] += count - earlier[0]
        batched[key[1:]] += round(total - earlier[1])
    return Run(
        seconds=now - began_at,
        latencies_s=served,
        failed=len(ended) - len(served),
        overdue_s=[each for each in ages_s if each > longest_s],
        latest_error=answers.latest_error,
        cpu_s=sum(used - before.cpu_s.get(pid, 0) for pid, used in after.cpu_s.items()),
        batches=batches,
        batched=batched,
    )


def figures(runs: Sequence[Run]) -> dict[str, Any]:
    """As `--format json` prints a side."""
    served, failed = sum(len(run.latencies_s) for run in runs), sum(run.failed for run in runs)
    ranks = percentiles_ms(runs)
    batches = sum((run.batches for run in runs), Counter())
    batched = sum((run.batched for run in runs), Counter())
    return {
        "rps": round(served / sum(run.seconds for run in runs), 1),
        "p50_ms": ranks[49] if ranks else None,
        "p99_ms": ranks[98] if ranks else None,
        "failed": failed,
        "requests": served + failed,
        "cpu_ms": round(1000 * sum(run.cpu_s for run in runs) / served, 2) if served else None,
        "batch_sizes": {".".join(key): round(batched[key] / batches[key], 1) for key in batches},
    }


def percentiles_ms(runs: Sequence[Run]) -> list[float]:
    times_s = [(each, 1) for run in runs for each in (*run.latencies_s, *run.overdue_s)]
    return [round(1000 * each, 1) for each in percentiles(times_s)] if times_s else []
