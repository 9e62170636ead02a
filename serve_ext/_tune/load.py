"""Sends the sample to the app: at random moments, or as fast as it answers."""

import asyncio
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp

from serve_ext._core.averages import percentiles
from serve_ext._terminal import CannotRun
from serve_ext._tune import loops
from serve_ext._tune.inputs import Body

# A trial ends early once this share of all its requests has been late.
_HOPELESS = 0.05
_TIMEOUT_S = 120
_OF_OVERLOAD = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass
class Answers:
    """What came of some requests."""

    # Infinite for one that failed.
    latencies_s: list[float] = field(default_factory=list)
    ended_at: list[float] = field(default_factory=list)
    latest_error: str = ""

    def percentile_s(self, rank: int) -> float:
        return percentiles((each, 1) for each in self.latencies_s)[rank - 1]

    def share_over(self, seconds: float) -> float:
        return sum(each > seconds for each in self.latencies_s) / len(self.latencies_s)

    @property
    def mean_s(self) -> float:
        """The mean latency of the requests that did not fail."""
        return statistics.fmean(each for each in self.latencies_s if each < math.inf)

    @property
    def failed_share(self) -> float:
        return self.latencies_s.count(math.inf) / len(self.latencies_s)


class Sender:
    """Posts the sample's bodies. Each run begins at the first, so that runs are comparable."""

    def __init__(self, url: str, bodies: Sequence[Body]) -> None:
        self._url, self._bodies = url, bodies

    async def at_random(self, rate: float, seconds: float, late_s: float) -> Answers:
        """Run an open loop. Latency counts from when a request was due, even if it left later."""
        count, answers, late = max(1, round(rate * seconds)), Answers(), 0

        async def send(number: int, due: float) -> None:
            nonlocal late
            is_late = await self._send(session, number, due, answers) > late_s
            late += is_late

        def has_a_chance(sent: int) -> bool:
            # By Little's law, most of a longer backlog must be late.
            is_backed_up = sent - len(answers.ended_at) > 3 * rate * late_s + 10
            return late <= _HOPELESS * count and not is_backed_up

        async with _session() as session:
            await loops.open_loop(send, loops.random_moments(count, seconds), has_a_chance)
        return answers

    async def in_turn(self, clients: int, seconds: float, group: int = 1) -> tuple[Answers, float]:
        """Run a closed loop, of whole groups and at least 3 rounds. Also returns its rate."""
        answers, begin, stopped_at = Answers(), time.monotonic(), math.inf

        async def send(number: int, due: float) -> None:
            await self._send(session, number, due, answers)

        def goes_on(sent: int) -> bool:
            nonlocal stopped_at
            if sent % group or sent < 3 * clients or time.monotonic() < begin + seconds:
                return True
            stopped_at = min(stopped_at, time.monotonic())
            return False

        async with _session() as session:
            await loops.closed_loop(send, clients, goes_on)
        # The rate is taken from the end of the first round, and over a whole number of groups.
        ends = answers.ended_at[clients - 1 :]
        count = max(1, sum(at <= stopped_at for at in ends) // group) * group
        count = min(count, len(ends) - 1)
        return answers, count / (ends[count] - ends[0])

    async def _send(
        self, session: aiohttp.ClientSession, number: int, due: float, answers: Answers
    ) -> float:
        body, status = self._bodies[number % len(self._bodies)], 0
        try:
            async with session.post(self._url, data=body.data) as response:
                status, content = response.status, await response.read()
            said = f"status {status}: {content[:200].decode(errors='replace')}"
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            status, said = 0, f"no answer: {type(error).__name__}"
        now, has_failed = time.monotonic(), not 0 < status < HTTPStatus.BAD_REQUEST
        if has_failed:
            answers.latest_error = f"The body on line {body.line} got {said.strip().rstrip('.')}."
            if 400 <= status < 500 and status not in _OF_OVERLOAD:
                raise CannotRun(f"{answers.latest_error} Mend that line, or check --route.")
        answers.latencies_s.append(math.inf if has_failed else now - due)
        answers.ended_at.append(now)
        return answers.latencies_s[-1]


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
    )
