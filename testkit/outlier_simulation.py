"""Routers' outlier detectors against simulated replicas, quick enough for a whole day."""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from serve_ext._routing.outliers import Health, OutlierDetector, Watched

FAILS_IN_S = 0.003
# Given the replica's number and the time: its share of failures, or None if it hangs.
Fault = Callable[[int, float], float | None]


@dataclass
class Story:
    """Each event is a time and a replica's number."""

    ejections: list[tuple[float, int]] = field(default_factory=list)
    returns: list[tuple[float, int]] = field(default_factory=list)
    # The requests that a fault of their replica's spoiled.
    spoiled: list[tuple[float, int]] = field(default_factory=list)
    most_out: int = 0
    now: float = 0.0

    def ejected(self, health: Health) -> None:
        self.ejections.append((self.now, health.key))

    def returned(self, health: Health) -> None:
        self.returns.append((self.now, health.key))

    def kept(self, health: Health) -> None:
        pass

    def changed(self, health: Health) -> None:
        pass


def simulate(
    replicas: int,
    seconds: float,
    fault: Fault = lambda replica, now: 0.0,
    bad: Callable[[float], float] = lambda now: 0.0,
    routers: int = 1,
    rate: float = 60,
    cost: Callable[[random.Random], float] = lambda chance: 0.05 * chance.lognormvariate(0, 0.5),
    seed: int = 0,
) -> Story:
    """`bad`: the share of requests that fail on any replica. Routers take the better of two."""
    chance, story, loads = random.Random(seed), Story(), [0] * replicas
    views = [
        (OutlierDetector(story), [Health(each) for each in range(replicas)]) for _ in range(routers)
    ]
    for detector, _ in views:
        detector.resize(replicas)
    ends, numbers, now = [], count(), 0.0
    while (now := now + chance.expovariate(rate)) < seconds:
        while ends and ends[0][0] < now:
            story.now, _, replica, detector, watched, has_failed = heapq.heappop(ends)
            loads[replica] -= 1
            if watched:
                detector.answered(watched, has_failed, story.now)
                story.most_out = max(story.most_out, len(detector.ejected))
        detector, healths = views[int(chance.random() * routers)]
        usable, avoided = [], detector.lacking_peers() if detector.suspects else ()
        while not usable:
            first = int(chance.random() * replicas)
            second = (first + 1 + int(chance.random() * (replicas - 1))) % replicas
            usable = [each for each in (first, second) if now >= healths[each].out_until]
            usable = [each for each in usable if each not in avoided] or usable
        replica, watched = min(usable, key=loads.__getitem__), None
        loads[replica] += 1
        if detector.wants_to_watch(healths[replica], now):
            detector.watch(watched := Watched(healths[replica], "", None, None, now))
        share = fault(replica, now)
        if is_spoiled := share is None or chance.random() < share:
            story.spoiled.append((now, replica))
        has_failed = is_spoiled or chance.random() < bad(now)
        takes_s = math.inf if share is None else FAILS_IN_S if has_failed else cost(chance)
        heapq.heappush(ends, (now + takes_s, next(numbers), replica, detector, watched, has_failed))
    return story
