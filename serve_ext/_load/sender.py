"""Sends the sample to the app: at random moments, or as fast as it answers."""

import math
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from serve_ext._core.averages import percentiles
from serve_ext._load import client, loops
from serve_ext._load.client import Answer
from serve_ext._load.sample import Numbered

# A trial ends early once this share of all its requests has been late.
_HOPELESS = 0.05


@dataclass
class Answers:
    """What came of some requests."""

    # Infinite for one that failed.
    latencies_s: list[float] = field(default_factory=list)
    ended_at: list[float] = field(default_factory=list)
    latest_error: str = ""
    # When each of those that have not ended was due, by its number in the run.
    waiting: dict[int, float] = field(default_factory=dict)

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


@dataclass(frozen=True)
class Sender:
    """The load generator. Latency counts from when a request was due, even if it left later."""

    url: str
    # Gives the requests of one run, without end.
    requests: Callable[[], Iterator[Numbered]]
    # Is told of each answer, with its request's place in the sample.
    hear: Callable[[int, Answer], None]
    # Whether latency ends with an answer's first chunk, and not with its last.
    to_first_chunk: bool = False

    async def at_random(self, rate: float, seconds: float, late_s: float) -> Answers:
        """Run an open loop, until it has sent all or too many have been late."""
        count, answers, late, seen = max(1, round(rate * seconds)), Answers(), 0, 0

        def has_a_chance(_: int) -> bool:
            nonlocal late, seen
            late += sum(each > late_s for each in answers.latencies_s[seen:])
            seen = len(answers.latencies_s)
            # By Little's law, most of a longer backlog must be late.
            is_backed_up = len(answers.waiting) > 3 * rate * late_s + 10
            return late <= _HOPELESS * count and not is_backed_up

        async with self.sending(answers) as send:
            await loops.open_loop(send, loops.random_moments(count, seconds), has_a_chance)
        return answers

    async def in_turn(self, clients: int, seconds: float, group: int = 1) -> tuple[Answers, float]:
        """Run a closed loop, of whole groups and at least 3 rounds. Also returns its rate."""
        answers, begin, stopped_at = Answers(), time.monotonic(), math.inf

        def goes_on(sent: int) -> bool:
            nonlocal stopped_at
            if sent % group or sent < 3 * clients or time.monotonic() < begin + seconds:
                return True
            stopped_at = min(stopped_at, time.monotonic())
            return False

        async with self.sending(answers) as send:
            await loops.closed_loop(send, clients, goes_on)
        # The rate is taken from the end of the first round, and over a whole number of groups.
        ends = answers.ended_at[clients - 1 :]
        count = max(1, sum(at <= stopped_at for at in ends) // group) * group
        count = min(count, len(ends) - 1)
        return answers, count / (ends[count] - ends[0])

    @asynccontextmanager
    async def sending(self, answers: Answers) -> AsyncIterator[loops.Send]:
        """A way for a loop to send the next request, which records what comes of it."""
        requests = self.requests()

        async def send(number: int, due: float) -> None:
            place, request = next(requests)
            answers.waiting[number] = due
            answer = await app.send(request)
            del answers.waiting[number]
            until = answer.first_chunk_at if self.to_first_chunk else answer.ended_at
            answers.latencies_s.append(math.inf if answer.has_failed else until - due)
            answers.ended_at.append(answer.ended_at)
            if answer.has_failed:
                answers.latest_error = repr(answer)
            self.hear(place, answer)

        async with client.connected(self.url) as app:
            yield send
