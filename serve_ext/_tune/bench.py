"""Runs the app with some settings under some load, and says what came of it."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from serve_ext._core.settings import FunctionSettings
from serve_ext._load.sender import Answers, Sender
from serve_ext._ray.commands.probe import Figures
from serve_ext._ray.commands.tuning_rig import TuningRig
from serve_ext._terminal import OutOfTime

# A process or a model that is at work for this share of the time may be the limit.
_BUSY, _HALF = 0.75, 0.5
# A machine that is this busy has no more to give.
FULL_MACHINE = 0.85
_A_DAY_S = 86_400


@dataclass(frozen=True)
class Choice:
    """One deployment's settings."""

    replicas: int
    limit: int
    functions: Mapping[str, FunctionSettings] = field(default_factory=dict)


Plan = Mapping[str, Choice]


class Run(NamedTuple):
    """One spell of load. Without the plugin, nothing is known of the deployments."""

    rate: float
    answers: Answers
    seconds: float
    # The share of all its CPUs that this machine used, and of one that the client or a proxy did.
    machine_share: float
    outside_share: float
    figures: Mapping[str, Figures]
    # As the doctor gives them.
    reports: Mapping[str, dict[str, Any]]
    bottleneck: str | None

    @property
    def p99_s(self) -> float:
        return self.answers.percentile_s(99)

    @property
    def is_crowded(self) -> bool:
        """Whether this machine, or the one proxy that gets the load, may have made requests late.

        A queue's tail grows long before its server is full.
        """
        return self.machine_share > _BUSY or self.outside_share > _HALF

    @property
    def is_limited_outside(self) -> bool:
        """Whether the load generator, or the proxy beside it, gave out before any replica did."""
        used_s = [
            max(
                [each.cpu_s, *(f.batches * f.run_s / f.concurrent for f in each.functions.values())]
            )
            for each in self.figures.values()
        ]
        is_full = self.machine_share > FULL_MACHINE or self.outside_share > _BUSY
        return is_full and max(used_s) < _BUSY * self.seconds


class Bench:
    """A plan of None is stock Ray: the app as its author set it, with one replica of each."""

    def __init__(self, rig: TuningRig, sender: Sender, until: float = math.inf) -> None:
        """A run that would end after `until`, on the monotonic clock, raises OutOfTime."""
        self.rig, self._sender, self._until = rig, sender, until

    def left_s(self) -> float:
        return self._until - time.monotonic()

    def offer(self, plan: Plan | None, rate: float, seconds: float, late_s: float) -> Run:
        async def load() -> tuple[Answers, float]:
            return await self._sender.at_random(rate, seconds, late_s), rate

        return self._run(plan, load)

    def saturate(self, plan: Plan | None, clients: int, seconds: float, group: int = 1) -> Run:
        return self._run(plan, lambda: self._sender.in_turn(clients, seconds, group))

    def _run(
        self, plan: Plan | None, load: Callable[[], Coroutine[Any, Any, tuple[Answers, float]]]
    ) -> Run:
        rig = self.rig
        is_new = rig.deploy({n: (c.replicas, c.limit) for n, c in plan.items()} if plan else None)
        rig.set_functions({name: each.functions for name, each in (plan or {}).items()})
        if is_new:
            # A replica's first requests load code and open connections.
            replicas = max((each.replicas for each in (plan or {}).values()), default=1)
            self._in_time(self._sender.in_turn(2 * replicas, 0))
        rig.begin()
        psutil.cpu_percent()
        began_at, cpu_s = time.monotonic(), time.process_time()
        answers, rate = self._in_time(load())
        seconds, cpu_s = time.monotonic() - began_at, time.process_time() - cpu_s
        machine_share = psutil.cpu_percent() / 100
        figures, proxy_s = rig.figures()
        outside_share = max(cpu_s, proxy_s) / seconds
        reports, bottleneck = rig.diagnosis()
        shares = machine_share, outside_share
        return Run(rate, answers, seconds, *shares, figures, reports, bottleneck["deployment"])

    def _in_time(self, load: Coroutine[Any, Any, tuple[Answers, float]]) -> tuple[Answers, float]:
        try:
            return asyncio.run(asyncio.wait_for(load, min(self.left_s(), _A_DAY_S)))
        except asyncio.TimeoutError:
            raise OutOfTime(
                "The time ran out before the app had been measured. Allow more --minutes."
            ) from None
