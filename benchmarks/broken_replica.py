"""One broken replica among sound ones, at 60 req/s by handle. The model takes 50 ms."""

import asyncio
import math
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import ray

import serve_ext
from benchmarks.report import Row
from serve_ext._core.stats import STATS
from testkit import apps, load, outlier_simulation
from testkit.actors import inside, replicas
from testkit.cluster import Cluster
from testkit.faults import break_replica

RATE, _TIMEOUT_S, _SOUND_S, _BROKEN_S = 60, 2, 5, 20
FAULTS = ("fails", "fails half", "hangs")


class Answer(NamedTuple):
    sent_at: float
    seconds: float
    # None if it failed, or its client gave up.
    pid: int | None


def _offer(handle: Any, seconds: float, after_each: Any = lambda: None) -> list[Answer]:
    answers = []

    async def send(_: int) -> None:
        start, pid, response = time.monotonic(), None, handle.predict.remote()
        with suppress(Exception):
            pid = await asyncio.wait_for(response, _TIMEOUT_S)
        answers.append(Answer(start, time.monotonic() - start, pid))
        after_each()

    asyncio.run(load.fixed_rate(send, RATE, seconds, grace_s=_TIMEOUT_S + 1))
    return answers


def _p99_ms(answers: list[Answer]) -> float:
    return 1000 * statistics.quantiles([each.seconds for each in answers], n=100)[-1]


def _percent_failed(answers: list[Answer]) -> float:
    return 100 * statistics.mean(each.pid is None for each in answers)


def _ejected() -> list[Any]:
    rows = (row for row in STATS.snapshot() if row["name"] == "router")
    return [each for row in rows for each in row["ejected"]]


def _ours(handle: Any, victim: Any, fault: str) -> tuple[float, list[Answer], float]:
    """The seconds until it is ejected, the answers from then on, and the seconds to its return."""
    ejected_at = math.inf

    def look() -> None:
        nonlocal ejected_at
        if ejected_at == math.inf and _ejected():
            ejected_at = time.monotonic()

    pid, broken_at = break_replica(victim, fault), time.monotonic()
    answers = [each for each in _offer(handle, _BROKEN_S, look) if each.sent_at > ejected_at]
    break_replica(victim, "")
    mended_at, fair = time.monotonic(), 1 / len(replicas("Model"))
    for _ in range(30):
        if statistics.mean(each.pid == pid for each in _offer(handle, 2)) > 0.7 * fair:
            break
    return ejected_at - broken_at, answers, time.monotonic() - mended_at


def broken_replica(cluster: Cluster) -> Iterator[Row]:
    for count in 4, 8:
        stock = {}
        with cluster.serving(apps.breakable(num_replicas=count).bind, False) as handle:
            for fault in FAULTS:
                break_replica(victim := replicas("Model")[0], fault)
                stock[fault] = _percent_failed(_offer(handle, 6))
                break_replica(victim, "")
        with cluster.serving(apps.breakable(num_replicas=count - 1).bind, False) as handle:
            _offer(handle, 2)
            sound_ms = _p99_ms(_offer(handle, 10))
        with cluster.serving(apps.breakable(num_replicas=count).bind, True) as handle:
            for fault in FAULTS:
                _offer(handle, _SOUND_S)
                ejection_s, answers, return_s = _ours(handle, replicas("Model")[0], fault)
                case, failed = f"one of {count} {fault}", _percent_failed(answers)
                yield Row(case, "s until ejected", 0, ejection_s, at_most=2, absolute=True)
                yield Row(case, "% failed", stock[fault], failed, at_most=0.5, absolute=True)
                yield Row(
                    case, "p99 ms, beside a sound fleet", sound_ms, _p99_ms(answers), None, 1.5
                )
                yield Row(case, "s until its share is back", 0, return_s, at_most=30, absolute=True)


def killed_replica(cluster: Cluster) -> Iterator[Row]:
    """One of 4, while 128 clients keep them full. Both sides have a limit of 32."""

    async def lost(handle: Any, pid: int) -> int:
        async def send(_: int) -> bool:
            with suppress(ray.exceptions.RayError):
                return bool(await handle.predict.remote())
            return False

        asyncio.get_running_loop().call_later(2, os.kill, pid, 9)
        return (await load.closed_loop(send, 128, 5, warm_up_s=0)).answers.count(False)

    def run(plugin: bool) -> int:
        model = apps.breakable(0.1, num_replicas=4, max_ongoing_requests=32)
        model = serve_ext.options(retry={"attempts": 2})(model) if plugin else model
        with cluster.serving(model.bind, plugin) as handle:
            return asyncio.run(lost(handle, inside(replicas("Model")[0], os.getpid)))

    yield Row("a replica is killed", "requests lost", run(False), run(True), None, 0, absolute=True)


def sound_day(_cluster: object) -> Iterator[Row]:
    """On a virtual clock, at 60 req/s. The share of bad requests changes every ten minutes."""
    shares = 0, 0.5, 0.01, 0.2, 0, 0.05
    for count, routers in (2, 1), (8, 4), (1000, 1), (1000, 100):
        story = outlier_simulation.simulate(
            count, 86_400, bad=lambda at: shares[int(at // 600) % len(shares)], routers=routers
        )
        case = f"a day of {count} sound replicas and {routers} router(s)"
        yield Row(case, "ejections", 0, len(story.ejections), at_most=0, absolute=True)
