"""More load than an app can serve, over HTTP: how much of its capacity is answered in time."""

import asyncio
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import aiohttp
from ray import serve

import serve_ext
from benchmarks.report import Row
from examples import minilm
from testkit import apps, load
from testkit.cluster import Cluster, wait_until
from testkit.loopback import ROOT

BUDGET_S = 1.0
BUDGET = {"x-request-timeout-seconds": str(BUDGET_S)}
_WARM_UP_S, _SECONDS = 3, 8
_BATCH, _BATCH_S = 4, 0.2
# Stock Ray is tried with each, and is credited with its best at each load.
_QUEUE_BOUNDS = (2, 4, 8)


class Answer(NamedTuple):
    sent_at: float
    seconds: float
    in_time: bool


@dataclass(frozen=True)
class Case:
    # Takes whether to tune it by hand, and the options of the deployment that holds the queue.
    app: Callable[..., Any]
    capacity: float | None = None
    body: Callable[[int], Any] = int


def _one_at_a_time(by_hand: bool, **options: Any) -> Any:
    @serve.deployment(**apps.QUICK_EXIT, **options)
    class Model:
        def __init__(self):
            self._device = ThreadPoolExecutor(1)

        async def __call__(self, _):
            await asyncio.get_running_loop().run_in_executor(self._device, time.sleep, 0.05)

    return Model.bind()


def _batched(by_hand: bool, size: int = _BATCH, **options: Any) -> Any:
    limit = {"max_ongoing_requests": 2 * size} if by_hand else {}
    return apps.batched(lambda _: _BATCH_S, size, **limit, **options)


def _behind_ingress(by_hand: bool, size: int = _BATCH, **options: Any) -> Any:
    limit = {"max_ongoing_requests": 2 * size} if by_hand else {}
    return apps.behind_ingress(_batched(by_hand, size), **limit, **options)


def _minilm(by_hand: bool, **options: Any) -> Any:
    app = minilm.app(minilm.download(), by_hand, **({} if by_hand else {"length_fn": len}))
    # A limit of twice the batch would hold more than a budget's worth of work.
    limit = {"max_ongoing_requests": 8} if by_hand else {}
    return app._bound_deployment.options(**limit, **options).bind()


def _paragraph(number: int) -> str:
    return " ".join(minilm.short_text(12 * number + part) for part in range(12))


CASES = {
    "one at a time": Case(_one_at_a_time, 20),
    "batched": Case(_batched, _BATCH / _BATCH_S),
    "behind an ingress": Case(_behind_ingress, _BATCH / _BATCH_S),
    "MiniLM on paragraphs": Case(_minilm, body=_paragraph),
    "MiniLM on mixed text": Case(_minilm, body=minilm.mixed_text),
}


async def _offer(
    url: str, body: Any, phases: list[tuple[float, float]], headers: dict[str, str]
) -> list[Answer]:
    """Each phase is a rate and its length. Every client leaves when its time is up."""
    chance, moments, start_s = random.Random(0), [], 0.0
    for rate, seconds in phases:
        moments += sorted(start_s + chance.uniform(0, seconds) for _ in range(int(rate * seconds)))
        start_s += seconds
    # With a header, the server's own timeout comes first.
    timeout = aiohttp.ClientTimeout(total=BUDGET_S * (2 if headers else 1))
    connector, begin = aiohttp.TCPConnector(limit=0), time.monotonic()
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout
    ) as client:

        async def request(number: int, at: float) -> Answer:
            start, is_ok = time.monotonic(), False
            try:
                async with client.post(url, json=body(number)) as response:
                    await response.read()
                    is_ok = response.ok
            except (asyncio.TimeoutError, aiohttp.ClientError):
                pass
            seconds = time.monotonic() - start
            return Answer(at, seconds, is_ok and seconds <= BUDGET_S)

        tasks = []
        for number, at in enumerate(moments):
            await asyncio.sleep(begin + at - time.monotonic())
            tasks.append(asyncio.create_task(request(number, at)))
        return await asyncio.gather(*tasks)


def _goodput(url: str, case: Case, rate: float, headers: dict[str, str]) -> float:
    # The last load may have left a backlog, in the proxy's sockets if nowhere else.
    wait_until(lambda: asyncio.run(_offer(url, case.body, [(10, 0.1)], {}))[0].in_time, 120)
    answers = asyncio.run(_offer(url, case.body, [(rate, _WARM_UP_S + _SECONDS)], headers))
    ends = (each.sent_at + each.seconds for each in answers if each.in_time)
    return sum(_WARM_UP_S <= end < _WARM_UP_S + _SECONDS for end in ends) / _SECONDS


def _variants(case: Case) -> dict[str, tuple[Callable[[], Any], bool]]:
    def shedding() -> Any:
        app = case.app(False)
        node = serve_ext.options(admission={"shed": True})(app._bound_deployment)
        return node.bind(*app._bound_deployment.init_args)

    return {
        "serve_ext": (partial(case.app, False), True),
        "serve_ext, shed": (shedding, True),
        "stock": (partial(case.app, True), False),
        **{
            f"stock, queue of {most}": (partial(case.app, True, max_queued_requests=most), False)
            for most in _QUEUE_BOUNDS
        },
    }


def _measure(cluster: Cluster, case: Case, loads: dict[Any, tuple[float, dict]]) -> dict[str, dict]:
    """Goodput over capacity, for each variant and load."""
    capacity, figures = case.capacity, {}
    if capacity is None:
        with cluster.serving(partial(case.app, False), True):
            capacity = load.over_http(cluster.url, case.body, clients=32, seconds=10).rate
        print(f"Capacity: {capacity:.1f} req/s", file=sys.stderr)
    for name, (app, plugin) in _variants(case).items():
        with cluster.serving(app, plugin):
            asyncio.run(_offer(cluster.url, case.body, [(0.7 * capacity, 3)], {}))
            figures[name] = {
                key: 100 * _goodput(cluster.url, case, times * capacity, headers) / capacity
                for key, (times, headers) in loads.items()
            }
    bounded = [figures.pop(name) for name in list(figures) if name.startswith("stock, ")]
    figures["stock, best max_queued_requests"] = {
        key: max(each[key] for each in bounded) for key in loads
    }
    return figures


def overload(cluster: Cluster) -> Iterator[Row]:
    """CASES, such as "batched,one at a time", runs only those apps."""
    loads = {
        f"{times}x, {style}": (times, headers)
        for style, headers in (("budget", BUDGET), ("hanging up", {}))
        for times in (2, 5)
    }
    for name in filter(None, os.environ.get("CASES", ",".join(CASES)).split(",")):
        figures = _measure(cluster, CASES[name], loads)
        for key, (_, headers) in loads.items():
            target = 80 if not headers else 90 if name in ("one at a time", "batched") else 85
            best = figures["stock, best max_queued_requests"][key]
            case = f"{name}, {key} (unbounded stock: {figures['stock'][key]:.0f})"
            yield Row(case, "% in time", best, figures["serve_ext"][key], target, absolute=True)
            if headers:
                shed = figures["serve_ext, shed"][key]
                yield Row(f"{name}, {key}, shed", "% in time", best, shed, target, absolute=True)


def below_capacity(cluster: Cluster) -> Iterator[Row]:
    for name in ("one at a time", "batched"):
        case, lost, recovery = CASES[name], {}, {}
        for variant in ("stock", "serve_ext", "serve_ext, shed"):
            with cluster.serving(*_variants(case)[variant]):
                load.over_http(cluster.url, clients=8, seconds=2, warm_up_s=0)
                phases = [(times * case.capacity, s) for times, s in ((0.7, 30), (5, 5), (0.7, 8))]
                answers = asyncio.run(_offer(cluster.url, int, phases, BUDGET))
            calm = [each for each in answers if each.sent_at < 30 - BUDGET_S]
            lost[variant] = 100 * statistics.mean(not each.in_time for each in calm)
            normal_s = max(each.seconds for each in calm if each.in_time)
            slow = [e.sent_at for e in answers if not e.in_time or e.seconds > normal_s]
            recovery[variant] = max(0.0, max(slow) - 35)
        for variant in ("serve_ext", "serve_ext, shed"):
            label = name + variant.removeprefix("serve_ext")
            for case_name, unit, figures, most in (
                ("0.7x", "% not in time", lost, 0.5 + lost["stock"]),
                ("after 5x", "s until latency is normal", recovery, 2 * BUDGET_S),
            ):
                pair = figures["stock"], figures[variant]
                yield Row(f"{label}, {case_name}", unit, *pair, at_most=most, absolute=True)


async def _bulk_and_interactive(url: str, rate: float) -> tuple[float, float]:
    async with load.http(url, headers={"x-request-priority": "low"}) as low, load.http(url) as send:
        bulk, interactive = await asyncio.gather(
            load.closed_loop(low, 64, 30, _WARM_UP_S),
            load.fixed_rate(send, rate, 30, _WARM_UP_S, grace_s=5),
        )
    return interactive.percentile_ms(95) / 1000 / _BATCH_S, bulk.rate + interactive.rate


def priorities(cluster: Cluster) -> Iterator[Row]:
    for name in ("batched", "behind an ingress"):
        case, figures = Case(partial(CASES[name].app, size=8), 8 / _BATCH_S), []
        for variant in ("stock", "serve_ext"):
            with cluster.serving(*_variants(case)[variant]):
                figures.append(asyncio.run(_bulk_and_interactive(cluster.url, 0.1 * case.capacity)))
        p95s, rates = zip(*figures, strict=True)
        yield Row(f"{name}, interactive p95", "batch times", *p95s, at_most=3, absolute=True)
        shares = (100 * rate / case.capacity for rate in rates)
        yield Row(f"{name}, total rate", "% of capacity", *shares, 90, absolute=True)


def goodput_chart(cluster: Cluster) -> Iterator[Row]:
    from matplotlib.figure import Figure

    offered = (0.5, 0.9, 1.2, 2, 5)
    figures = _measure(cluster, CASES["batched"], {times: (times, BUDGET) for times in offered})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, goodput in figures.items():
        colour = "#1565c0" if name.startswith("serve_ext") else "#757575"
        axes.plot(offered, goodput.values(), "o--" if "," in name else "o-", c=colour, label=name)
    axes.set(xlabel="offered load over capacity", ylabel="answered in time, % of capacity")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right", frameon=False)
    figure.savefig(ROOT / "docs" / "goodput.png", dpi=110)
    for times in offered:
        pair = (figures[name][times] for name in ("stock, best max_queued_requests", "serve_ext"))
        yield Row(f"batched, {times}x", "% in time", *pair, 0.95)
