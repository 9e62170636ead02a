"""A fleet of batching replicas on a virtual clock, scaled by the real policies, ours or Ray's.

The meter, the cost learner, the policies and Ray's delays are real. Routing and queues are not.
"""

import heapq
import itertools
import math
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from ray.serve import autoscaling_policy
from ray.serve.config import AutoscalingConfig

from serve_ext._autoscaling.capacity import CapacityPolicy
from serve_ext._batching.size import SizeLearner
from serve_ext._core.cost import CostModel, Observation
from serve_ext._replica.load import METRIC, SPAN
from serve_ext._replica.meter import Meter, Work


@dataclass(frozen=True)
class Model:
    size: int = 16
    fixed_s: float = 0.8
    item_s: float = 0.0125

    def seconds(self, size: int) -> float:
        return self.fixed_s + self.item_s * size

    @property
    def capacity(self) -> float:
        return self.size / self.seconds(self.size)


@dataclass
class Outcome:
    # For each second: the running replicas, and the count that the policy has asked for.
    replicas: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    shed: int = 0

    @property
    def p95_s(self) -> float:
        return statistics.quantiles(self.latencies, n=20)[-1]

    def changes(self, after_s: int) -> int:
        return sum(a != b for a, b in itertools.pairwise(self.targets[after_s:]))


class _Replica:
    def __init__(self, model: Model, now: float) -> None:
        self.meter, self.cost = Meter(2 * model.size, now), CostModel()
        self.sizes = SizeLearner(self.cost, model.size)
        self.waiting: deque[tuple[float, float]] = deque()
        self.is_busy = self.has_stopped = False
        self.calls, self.inside_s = 0, 0.0
        self.points: deque[tuple[float, dict[str, float]]] = deque()
        self.series: dict[str, list[SimpleNamespace]] = {}

    def report(self, model: Model, look_back_s: float, now: float) -> None:
        call_s = self.cost.curve.observations and 1 / self.cost.best_rate(model.size, None)
        work = Work(0, self.calls, len(self.waiting), self.inside_s, call_s or None)
        seconds = now - self.meter.sampled_at
        if (sample := self.meter.sample([work] if self.calls else [], now)) is None:
            return
        fields = {METRIC + name: value for name, value in sample._asdict().items()}
        self.points.append((now, {**fields, SPAN: seconds}))
        while self.points[0][0] < now - look_back_s:
            self.points.popleft()
        self.series = {
            name: [SimpleNamespace(timestamp=at, value=point[name]) for at, point in self.points]
            for name in self.points[0][1]
        }


@dataclass
class Fleet:
    model: Model
    # The offered load at each time, in replicas.
    load: Callable[[float], float]
    # None for Ray's own policy.
    target: float | None = 0.7
    settings: dict = field(default_factory=dict)
    seed: int = 0
    start_up_s: float = 10
    most_queued: float = math.inf
    # Clients that send again as soon as they are answered, until they have sent so many in all.
    bulk: tuple[int, int] = (0, 0)
    restart_controller_at: float = math.inf
    reports_stop_at: float = math.inf

    def run(self, seconds: int) -> Outcome:
        self._config = AutoscalingConfig(**{"max_replicas": 100, **self.settings})
        self._chance, self._now, self._outcome = random.Random(self.seed), 0.0, Outcome()
        self._events, self._order = [], itertools.count()
        self._running, self._starting, self._untold = [], 0, 0
        self._queue: deque[float] = deque()
        self._ongoing = deque(maxlen=int(self._config.look_back_period_s))
        self._wanted = self._config.initial_replicas or self._config.min_replicas
        self._bulk_left = self.bulk[1]
        self._start_controller()
        for _ in range(self._wanted):
            self._add_replica()
        for _ in range(self.bulk[0]):
            self._send_bulk()
        self._at(0, self._each_second)
        self._at(self.restart_controller_at, self._start_controller)
        with mock.patch.object(autoscaling_policy, "time", SimpleNamespace(time=lambda: self._now)):
            while self._events[0][0] < seconds:
                self._now, _, action, args = heapq.heappop(self._events)
                action(*args)
        return self._outcome

    def _at(self, moment: float, action: Callable, *args) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action, args))

    # The controller.

    def _start_controller(self) -> None:
        policy = autoscaling_policy.default_autoscaling_policy
        policy = CapacityPolicy(self.target, policy) if self.target else policy
        self._policy, self._state = autoscaling_policy._apply_autoscaling_config(policy), {}

    def _each_second(self) -> None:
        now, rate = self._now, self.load(self._now) * self.model.capacity
        self._at(now + 1, self._each_second)
        while rate and (now := now + self._chance.expovariate(rate)) < self._now + 1:
            self._at(now, self._arrive)
        self._ongoing.append((sum(each.meter.ongoing for each in self._running), len(self._queue)))
        decision, self._state = self._policy(self._context())
        config = self._config
        self._wanted = max(config.min_replicas, min(math.ceil(decision), config.max_replicas))
        while len(self._running) + self._starting < self._wanted:
            self._starting += 1
            self._at(self._now + self.start_up_s, self._started)
        while len(self._running) > self._wanted:
            self._running.pop().has_stopped = True
        self._outcome.replicas.append(len(self._running))
        self._outcome.targets.append(self._wanted)

    def _context(self) -> SimpleNamespace:
        metrics = defaultdict(dict)
        for replica in self._running if self.target else ():
            for name, points in replica.series.items():
                metrics[name][replica] = points
        running, queued = map(statistics.fmean, zip(*self._ongoing, strict=True))
        return SimpleNamespace(
            config=self._config,
            current_time=self._now,
            current_num_replicas=len(self._running),
            target_num_replicas=self._wanted,
            running_replicas=self._running,
            total_num_requests=running + queued,
            total_queued_requests=queued,
            raw_metrics=metrics,
            policy_state=self._state,
        )

    def _started(self) -> None:
        self._starting -= 1
        if len(self._running) < self._wanted:
            self._fill(self._add_replica())

    def _add_replica(self) -> _Replica:
        self._running.append(replica := _Replica(self.model, self._now))
        first_s = self._chance.uniform(0.5, 1) * self._config.metrics_interval_s
        self._at(self._now + first_s, self._report, replica)
        return replica

    def _report(self, replica: _Replica) -> None:
        if not replica.has_stopped and self._now < self.reports_stop_at:
            replica.report(self.model, self._config.look_back_period_s, self._now)
            self._at(self._now + self._config.metrics_interval_s, self._report, replica)

    # The router and the replicas.

    def _send_bulk(self) -> None:
        if self._bulk_left:
            self._bulk_left -= 1
            self._arrive()

    def _arrive(self) -> None:
        self._untold += 1
        if len(self._queue) >= self.most_queued:
            self._outcome.shed += 1
            return
        self._queue.append(self._now)
        if self._running:
            two = self._chance.choices(self._running, k=2)
            self._fill(min(two, key=lambda replica: replica.meter.ongoing))

    def _fill(self, replica: _Replica) -> None:
        meter = replica.meter
        while self._queue and meter.ongoing < meter.limit and not replica.has_stopped:
            meter.offer(self._untold, 0)
            meter.begin(self._now)
            self._untold, replica.calls = 0, replica.calls + 1
            replica.waiting.append((self._queue.popleft(), self._now))
        if replica.waiting and not replica.is_busy:
            size = min(len(replica.waiting), self.model.size)
            seconds = self.model.seconds(size) * self._chance.lognormvariate(0, 0.03)
            batch, replica.is_busy = [replica.waiting.popleft() for _ in range(size)], True
            self._at(self._now + seconds, self._answer, replica, batch, seconds)

    def _answer(self, replica: _Replica, batch: list[tuple[float, float]], seconds: float) -> None:
        if self.target:
            replica.sizes.observe(Observation(len(batch), len(batch), seconds))
        for arrived_at, admitted_at in batch:
            replica.meter.end(self._now)
            replica.inside_s += self._now - admitted_at
            self._outcome.latencies.append(self._now - arrived_at)
            self._send_bulk()
        replica.is_busy = False
        self._fill(replica)
