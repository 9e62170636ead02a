"""The real batch queue and window on a virtual clock, with cost curves and kinds of arrival."""

import asyncio
import itertools
import math
import random
import statistics
from bisect import bisect
from collections import deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from serve_ext._batching.call import Call
from serve_ext._batching.function import BatchedFunction, Host
from serve_ext._batching.need import need_of
from serve_ext._batching.queue import Batcher
from serve_ext._batching.tuner import Limits
from serve_ext._batching.wrappers import Extras
from serve_ext._deploy.limits import BatchShape
from serve_ext._replica.window_policy import WindowPolicy
from testkit.simulation import now, on_virtual_clock

CEILING, WAIT_S, DEFAULT_LIMIT = 32, 0.01, 5
Cost = Callable[[list[float], random.Random], float]


def _stalling(cost: Cost) -> Cost:
    """The machine stalls every 3 s or so, for a time with a heavy tail, whatever is running."""
    chance = random.Random(0)
    moments = list(itertools.accumulate(chance.expovariate(1 / 3) for _ in range(300)))
    stalled_s = [
        0,
        *itertools.accumulate(min(0.05 * chance.paretovariate(1.5), 2) for _ in moments),
    ]

    def stalled(lengths: list[float], noise: random.Random) -> float:
        seconds = cost(lengths, noise)
        before, after = (stalled_s[bisect(moments, now() + at)] for at in (0, seconds))
        return seconds + after - before

    return stalled


def _slowed(cost: Cost, factor: Callable[[float], float]) -> Cost:
    return lambda lengths, chance: cost(lengths, chance) * factor(now())


def _compiled(shape_of: Callable[[int], int]) -> Cost:
    """The first batch of each shape takes 2 s more."""
    shapes: WeakKeyDictionary[random.Random, set[int]] = WeakKeyDictionary()

    def cost(lengths: list[float], chance: random.Random) -> float:
        seen, shape = shapes.setdefault(chance, set()), shape_of(len(lengths))
        is_new = shape not in seen
        seen.add(shape)
        return 0.05 + 0.001 * shape + 2 * is_new

    return cost


COSTS: dict[str, Cost] = {
    "flat": lambda lengths, chance: 0.1 + 0.0005 * len(lengths),
    "linear": lambda lengths, chance: 0.002 + 0.005 * len(lengths),
    "stepped": lambda lengths, chance: 0.02 * math.ceil(len(lengths) / 8) ** 1.5,
    "padded": lambda lengths, chance: 0.008 + 0.001 * len(lengths) * max(lengths),
    "noisy": lambda lengths, chance: (0.03 + 0.002 * len(lengths)) * chance.lognormvariate(0, 0.4),
    # A batch lasts as long as its longest output.
    "heavy tail": lambda lengths, chance: (
        0.01 * max(min(chance.paretovariate(1.3), 100) for _ in lengths)
    ),
    "compiled, padded": _compiled(lambda size: 1 << (size - 1).bit_length()),
    "compiled, exact": _compiled(lambda size: size),
}
for _name in ("flat", "padded"):
    COSTS[f"{_name}, stalls"] = _stalling(COSTS[_name])
    COSTS[f"{_name}, drift"] = _slowed(COSTS[_name], lambda at: 2 ** math.sin(at / 5))
    COSTS[f"{_name}, steps"] = _slowed(COSTS[_name], lambda at: 3 if at // 12 % 2 else 1)


def _failing(error: type[Exception], chance_of: Callable[[int], float]) -> Cost:
    def cost(lengths: list[float], chance: random.Random) -> float:
        if chance.random() < chance_of(len(lengths)):
            raise error
        return COSTS["flat"](lengths, chance)

    return cost


FAULTS = {
    "12 fit in memory": _failing(MemoryError, lambda size: size > 12),
    "12 fit, in other words": _failing(ValueError, lambda size: size > 12),
    "1 input in 50 is bad": _failing(ValueError, lambda size: 1 - 0.98**size),
}


class Arrivals(NamedTuple):
    clients: int = 0
    # For an open loop: the share of what full batches could serve, and how many come together.
    load: float = 0
    burst: int = 1
    # How long after the one before each client starts.
    stagger_s: float = 0


ARRIVALS = {
    "steady, 30%": Arrivals(load=0.3),
    "steady, 70%": Arrivals(load=0.7),
    "bursts of 24, 50%": Arrivals(load=0.5, burst=24),
    "1 client": Arrivals(clients=1),
    "8 clients": Arrivals(clients=8),
    "96 clients": Arrivals(clients=96),
}


class Outcome(NamedTuple):
    rate: float
    p99_s: float
    # Of each batch after the warm-up: when it began, its size, and the window at that time.
    batches: list[tuple[float, int, int]]
    # Calls a second that the replica thinks it can serve: at the end, and over the whole time.
    capacity: float
    mean_capacity: float
    # Of the requests after the warm-up.
    failed_share: float

    @property
    def sizes(self) -> list[int]:
        return [size for _, size, _ in self.batches]

    @property
    def windows(self) -> list[int]:
        return [window for *_, window in self.batches]


class Replica(Host):
    """Hosts the queue as Serve does. Requests beyond its window wait outside, in order."""

    def __init__(
        self,
        requests: int,
        limit: float | None,
        adaptive: bool | str,
        timeouts: Mapping[str, float],
    ) -> None:
        self.window = WindowPolicy(DEFAULT_LIMIT, max(DEFAULT_LIMIT, 2 * requests))
        self.ongoing = self.proven = 0
        self._limit, self._adaptive, self._timeouts = limit, adaptive, timeouts
        self._outside: deque[asyncio.Future] = deque()

    def limit(self) -> float:
        return self._limit or self.window.bound().requests

    def limits(self, loop) -> Limits:
        return Limits(self.limit(), self._limit or DEFAULT_LIMIT, not self._limit, self._adaptive)

    def fit_window(self, tuner, concurrency: int) -> float:
        if self._limit:
            return math.inf
        tuner.proven = self.proven
        self.window.learn(0, need := need_of(tuner, concurrency, DEFAULT_LIMIT, self._timeouts))
        asyncio.get_running_loop().call_later(0.002, self._admit)
        return need.largest_batch

    def start(self, size: float):
        def report(has_worked: bool) -> None:
            self.proven = max(self.proven, size * has_worked)

        return report

    def is_full(self) -> bool:
        return self.ongoing >= self.limit()

    async def serve(self, batcher: Batcher, length: float) -> None:
        loop = asyncio.get_running_loop()
        self._outside.append(admitted := loop.create_future())
        self._admit()
        await admitted
        call = Call(loop.create_future(), None, [None, length], owner=id(admitted))
        batcher.queue_on(loop).submit(call)
        try:
            await call.future
        finally:
            self.ongoing -= 1
            # The router hears of the free slot, and sends the next request.
            loop.call_later(0.002, self._admit)

    def _admit(self) -> None:
        while self._outside and self.ongoing < self.limit():
            if not (admitted := self._outside.popleft()).done():
                self.ongoing += 1
                admitted.set_result(None)


def _length(chance: random.Random) -> float:
    return chance.choices((12, 48, 120), (80, 15, 5))[0]


def _schedule(cost: Cost, arrivals: Arrivals, seed: int, end_s: float) -> list[float]:
    chance = random.Random(seed)
    cost = COSTS["flat"] if cost in FAULTS.values() else cost
    full = [cost([_length(chance) for _ in range(CEILING)], chance) for _ in range(200)]
    rate = arrivals.load * CEILING / statistics.mean(full[1:]) / arrivals.burst
    starts = itertools.accumulate(chance.expovariate(rate) for _ in itertools.count())
    starts = itertools.takewhile(lambda start: start < end_s, starts)
    return sorted(start + 0.0002 * n for start in starts for n in range(arrivals.burst))


def simulate(
    cost: Cost,
    arrivals: Arrivals,
    seed: int = 0,
    adaptive: bool | str = "auto",
    ceiling: int = CEILING,
    wait_s: float = WAIT_S,
    knows_lengths: bool = False,
    warm_up_s: float = 10,
    seconds: float = 60,
    size_fn: Callable[[list[float]], float] | None = None,
    # A fixed limit. Without one, a tuned queue has its window, and any other the sized limit.
    limit: int | None = None,
    timeouts: Mapping[str, float] = {"graceful_shutdown_timeout_s": 20},
) -> Outcome:
    end_s = warm_up_s + seconds
    lengths, noise, turnaround = (random.Random(seed + n) for n in (1, 2, 3))
    requests = BatchShape("handler", ceiling, counts_requests=not size_fn).requests
    replica = Replica(requests, limit or (None if adaptive else 2 * CEILING), adaptive, timeouts)
    batcher = None
    latencies, failures, batches, call_times, span = [], [], [], [], [0.0, 0.0]

    async def handler(items):
        if now() >= warm_up_s:
            batches.append((now(), len(items), replica.limit()))
        try:
            seconds = cost(items, noise)
        except Exception:
            await asyncio.sleep(COSTS["flat"](items, noise))
            raise
        await asyncio.sleep(seconds)
        if now() >= warm_up_s and (call_s := batcher.function.tuner.best_call_s(math.inf)):
            call_times.append((call_s, seconds))
        return items

    settings = SimpleNamespace(
        max_batch_size=ceiling,
        batch_wait_timeout_s=wait_s,
        max_concurrent_batches=1,
        batch_size_fn=size_fn,
        handle_batch_func=handler,
    )
    extras = Extras(length_fn=float if knows_lengths else None)

    async def request():
        start = now()
        try:
            await replica.serve(batcher, _length(lengths))
        except (MemoryError, ValueError):
            failures.extend([start] * (now() >= warm_up_s))
        else:
            # The rate is taken from answer to answer, so it matters little where a batch ends.
            span[now() >= warm_up_s] = now()
            if now() >= warm_up_s:
                latencies.append(now() - start)

    async def client(number: int):
        await asyncio.sleep(number * arrivals.stagger_s)
        while True:
            await asyncio.sleep(turnaround.uniform(0.001, 0.003))
            await request()

    async def load():
        nonlocal batcher
        batcher = Batcher(BatchedFunction(settings, replica, extras))
        tasks = [asyncio.ensure_future(client(n)) for n in range(arrivals.clients)]
        for at in _schedule(cost, arrivals, seed, end_s) if arrivals.load else ():
            await asyncio.sleep(at - now())
            tasks.append(asyncio.ensure_future(request()))
        await asyncio.sleep(end_s - now())

    on_virtual_clock(load())
    rate = len(latencies) / (span[1] - span[0])
    p99_s = statistics.quantiles(latencies, n=100, method="inclusive")[98]
    capacity = 1 / batcher.function.tuner.best_call_s(math.inf)
    mean_capacity = 1 / statistics.fmean(*zip(*call_times, strict=True))
    failed_share = len(failures) / len(failures + latencies)
    return Outcome(rate, p99_s, batches, capacity, mean_capacity, failed_share)
