"""The batching policy on a virtual clock, with cost curves and kinds of arrival."""

import heapq
import itertools
import math
import random
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from serve_ext._batching.policy.plan import Batch, next_batch
from serve_ext._batching.policy.tuner import Tuner

CEILING, WAIT_S = 32, 0.01
Cost = Callable[[list[float], random.Random], float]
COSTS: dict[str, Cost] = {
    "flat": lambda lengths, chance: 0.1 + 0.0005 * len(lengths),
    "linear": lambda lengths, chance: 0.002 + 0.005 * len(lengths),
    "stepped": lambda lengths, chance: 0.02 * math.ceil(len(lengths) / 8) ** 1.5,
    "padded": lambda lengths, chance: 0.008 + 0.001 * len(lengths) * max(lengths),
    "noisy": lambda lengths, chance: (0.03 + 0.002 * len(lengths)) * chance.lognormvariate(0, 0.4),
}


class Arrivals(NamedTuple):
    clients: int = 0
    # For an open loop: the share of what full batches could serve, and how many come together.
    load: float = 0
    burst: int = 1


ARRIVALS = {
    "steady, 30%": Arrivals(load=0.3),
    "steady, 70%": Arrivals(load=0.7),
    "bursts of 24, 50%": Arrivals(load=0.5, burst=24),
    "1 client": Arrivals(clients=1),
    "8 clients": Arrivals(clients=8),
    "96 clients": Arrivals(clients=96),
}


@dataclass
class Item:
    queued_at: float
    length: float


class Outcome(NamedTuple):
    rate: float
    p99_s: float
    sizes: list[int]


def _length(chance: random.Random) -> float:
    return chance.choices((12, 48, 120), (80, 15, 5))[0]


def _schedule(cost: Cost, arrivals: Arrivals, seed: int, end_s: float) -> list[float]:
    chance = random.Random(seed)
    if arrivals.clients:
        return sorted(chance.uniform(0, 0.005) for _ in range(arrivals.clients))
    full = [cost([_length(chance) for _ in range(CEILING)], chance) for _ in range(200)]
    rate = arrivals.load * CEILING / statistics.mean(full) / arrivals.burst
    starts = itertools.accumulate(chance.expovariate(rate) for _ in itertools.count())
    starts = itertools.takewhile(lambda start: start < end_s, starts)
    return sorted(start + 0.0002 * n for start in starts for n in range(arrivals.burst))


def simulate(
    cost: Cost,
    arrivals: Arrivals,
    seed: int = 0,
    adaptive: bool = True,
    ceiling: int = CEILING,
    wait_s: float = WAIT_S,
    knows_lengths: bool = False,
    warm_up_s: float = 10,
    seconds: float = 60,
    # To go on from an earlier run.
    tuner: Tuner | None = None,
    start_s: float = 0,
) -> Outcome:
    end_s, tuner = start_s + warm_up_s + seconds, tuner or Tuner(knows_lengths=knows_lengths)
    lengths, noise, turnaround = (random.Random(seed + n) for n in (1, 2, 3))
    due = [start_s + at for at in _schedule(cost, arrivals, seed, warm_up_s + seconds)]
    queue: deque[Item] = deque()
    now, measured_from, latencies, sizes = start_s, start_s, [], []

    def admit(until: float, running: bool) -> None:
        while due and due[0] <= until:
            at = heapq.heappop(due)
            tuner.waits.arrived(at, running or bool(queue), wait_s)
            queue.append(Item(at, _length(lengths)))

    while now < end_s and (due or queue):
        admit(now, running=False)
        plan = next_batch(
            [queue] if queue else [], tuner.rules(ceiling, wait_s, False, adaptive, now), now
        )
        if not isinstance(plan, Batch):
            now = min(plan, due[0] if due else math.inf)
            continue
        for item in plan.items:
            queue.remove(item)
        sample, taken = (
            tuner.started(plan, wait_s, now),
            cost([item.length for item in plan.items], noise),
        )
        now += taken
        admit(now, running=True)
        tuner.succeeded(sample, taken, wait_s, now)
        if now >= start_s + warm_up_s:
            latencies += [now - item.queued_at for item in plan.items]
            sizes.append(len(plan.items))
        else:
            measured_from = now
        for _ in plan.items if arrivals.clients else ():
            heapq.heappush(due, now + turnaround.uniform(0.001, 0.003))
    rate = len(latencies) / (now - measured_from)
    return Outcome(rate, statistics.quantiles(latencies, n=100)[98], sizes)
