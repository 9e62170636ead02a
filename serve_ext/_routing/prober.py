"""Asks replicas for their load or for slots. Each has one question at a time."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Protocol

from serve_ext import _log
from serve_ext._core.protocol import HOLD_S, LoadReport
from serve_ext._core.settings import DEFAULTS
from serve_ext._core.stats import STATS, Tally
from serve_ext._routing.pool import NotUnderstood, Replica, ReplicaPool

# A question is given up, and may be asked again, this long after its answer was due at the latest.
_ABANDON_S = 10.0
# Granted slots that no request has claimed by then go back to the replica.
_CLAIM_S = 0.005
_MIN_TICK_S = 0.01
_REPEAT_S = 60.0


class Listener(Protocol):
    """Hears what probing finds out, for Ray's own cache."""

    def counted(self, key: Hashable, ongoing: int) -> None: ...

    def lost(self, key: Hashable, error: BaseException) -> bool:
        """A probe could not reach the replica. Returns True if the replica has died."""


class RoutingReport:
    """One router's figures about probing, and its lines in the log about why requests wait."""

    def __init__(self, callee: str, clock: Callable[[], float], tally: Tally, **tags: str) -> None:
        self.deadline_s = STATS.series("serve_ext_probe_deadline_s", **tags)
        self.latency_ms = STATS.series("serve_ext_probe_latency_ms", **tags)
        self._timeouts = STATS.series("serve_ext_probe_timeouts", **tags)
        self._callee, self._clock, self._tally = callee, clock, tally
        self._said_at: dict[str, float] = {}

    def probe_missed(self, key: Hashable, deadline_s: float) -> None:
        self._timeouts.add()
        self._say(
            "probes are slow",
            f"{key} did not answer within {deadline_s:.2g} s. Its answer will still be used. "
            "Look for blocking code on the replica's event loop, or a slow network. To wait "
            "longer for a preferred replica, raise the deadline's initial_s and max_s.",
        )

    def loop_stalled(self, seconds: float) -> None:
        self._say(
            "this process's event loop stalled",
            f"it stood still for {seconds:.2g} s, through no fault of the replicas. "
            "Move blocking code off the loop, or give this process more CPU.",
        )

    def replicas_full(self, waited_s: float) -> None:
        waited = f"a request has waited {waited_s:.1f} s for a slot."
        if ejected := self._tally.ejected:
            self._say(
                "ejection has left too little capacity",
                f"{waited} Replace the {ejected} ejected replica(s), or add others.",
            )
        else:
            self._say(
                "its replicas are full",
                f"{waited} Add replicas, or raise max_ongoing_requests if they have capacity to "
                "spare.",
            )

    def unreachable(self, key: Hashable, error: BaseException) -> None:
        self._say("a replica is unreachable", f"asking {key} gave {type(error).__name__}.")

    def _say(self, cause: str, detail: str) -> None:
        now = self._clock()
        if now - self._said_at.get(cause, -math.inf) >= _REPEAT_S:
            self._said_at[cause] = now
            _log.warn(f"routing to {self._callee} waits because {cause}: {detail}")


class Prober:
    """Sends one router's questions to its replicas."""

    def __init__(self, pool: ReplicaPool, listener: Listener, report: RoutingReport) -> None:
        self.options, self.report = DEFAULTS.deadline, report
        self.round_trip_s = 0.0
        self._pool, self._loop, self._listener = pool, pool.loop, listener

    def probe(self, replica: Replica, unused: int = 0) -> None:
        if not replica.question:
            replica.due = self._loop.create_future()
            self._start(replica, self._probe(replica, unused))

    def join_waitlist(self, replica: Replica, wants: int) -> None:
        if not replica.question:
            replica.waitlisted = True
            self._start(replica, self._wait_for_slots(replica, wants))

    def _start(self, replica: Replica, question: Coroutine[Any, Any, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            replica.question = None
            self._stop_waiting_for(replica)
            error = None if task.cancelled() else task.exception()
            with _log.contained("handling a replica's answer"):
                if isinstance(error, NotUnderstood):
                    replica.has_waitlist = False
                elif error:
                    replica.unreachable(self._loop.time())
                    if not self._listener.lost(replica.key, error):
                        self.report.unreachable(replica.key, error)
                self._pool.reindex(replica)

        replica.question = self._loop.create_task(question)
        replica.question.add_done_callback(finish)
        self._pool.reindex(replica)

    @staticmethod
    def _stop_waiting_for(replica: Replica) -> None:
        if replica.due:
            replica.due.set_result(None)
            replica.due = None

    async def _probe(self, replica: Replica, unused: int) -> None:
        options, now = self.options, self._loop.time()
        deadline_s = replica.deadline.seconds(options, now)
        stamp = replica.asked(now)
        self.report.deadline_s.add(deadline_s)
        answer = self._loop.create_task(self._ask_load(replica, deadline_s, unused))
        latency_s, late = 0.0, False
        try:
            while not answer.done():
                latency_s += await self._tick(answer, deadline_s, latency_s)
                if not late and latency_s >= deadline_s and not answer.done():
                    late = True
                    replica.deadline.missed()
                    self._stop_waiting_for(replica)
                    self.report.probe_missed(replica.key, deadline_s)
                if latency_s > options.max_s + _ABANDON_S:
                    return
            report = answer.result()
        finally:
            answer.cancel()
        now = self._loop.time()
        replica.deadline.answered(options, latency_s, late, now)
        self.round_trip_s = latency_s
        self.report.latency_ms.add(1000 * latency_s)
        if replica.probed(stamp, report, now):
            self._listener.counted(replica.key, report.ongoing)

    async def _ask_load(self, replica: Replica, deadline_s: float, unused: int) -> LoadReport:
        # A full replica reads plain probes as a stock router's wish for a slot, so avoid those.
        if replica.has_waitlist and (unused or replica.full):
            try:
                return await replica.link.ask(0, unused)
            except NotUnderstood:
                replica.has_waitlist = False
        return LoadReport(await replica.link.probe(deadline_s))

    async def _tick(
        self, answer: asyncio.Task[LoadReport], deadline_s: float, waited_s: float
    ) -> float:
        """Wait a little for the answer. Return the time taken, less any stall of our own loop."""
        # Ticks lengthen once the answer is late, so that a frozen replica costs next to nothing.
        tick_s = max(_MIN_TICK_S, deadline_s / 8, waited_s - deadline_s)
        start = self._loop.time()
        await asyncio.wait([answer], timeout=tick_s)
        taken = self._loop.time() - start
        if taken <= 2 * tick_s:
            return taken
        if taken > deadline_s:
            self.report.loop_stalled(taken)
        return tick_s

    async def _wait_for_slots(self, replica: Replica, wants: int) -> None:
        stamp = replica.stamp()
        patience_s = HOLD_S + self.options.max_s + _ABANDON_S
        report = await asyncio.wait_for(replica.link.ask(wants, 0), patience_s)
        replica.waitlist_answered(stamp, report, self._loop.time())
        self._listener.counted(replica.key, report.ongoing)
        if report.granted:
            self._loop.call_later(_CLAIM_S, self._give_back, replica)

    def _give_back(self, replica: Replica) -> None:
        if not (replica.granted and replica.key in self._pool.replicas):
            replica.granted = 0
        elif replica.question:
            # They go back with the next question, which has to wait for the one that is open.
            self._loop.call_later(_CLAIM_S, self._give_back, replica)
        else:
            unused, replica.granted = replica.granted, 0
            self.probe(replica, unused)
            self._pool.reindex(replica)
