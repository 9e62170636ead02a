"""Ejection behind HAProxy, where no router of ours sees the requests.

Each replica counts its own outcomes and posts them on a board. One that fails requests reads its
peers' counts, and puts itself before the routers' own detector. If that ejects it, it fails
HAProxy's health check until its time out is over.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from serve_ext import _log
from serve_ext._core.averages import Recent
from serve_ext._core.stats import STATS
from serve_ext._routing.ejection import HAS_FAILED, EjectionLog, Outcome
from serve_ext._routing.outliers import Counts, Health, OutlierDetector, Watched

# A replica posts this often while it has requests, and at least this often. In a large deployment
# it posts less often, so that the board gets no more than so many posts a second.
_TICK_S, _HEARTBEAT_S, _MOST_POSTS_A_SECOND = 0.25, 2.0, 400
# A post that is older than this is of a replica that has gone. With no news of its peers for this
# long, an ejected replica comes back.
_STALE_S = 6.0
_COUNTED_EVERY_S = 30.0
# HAProxy asks a replica that is up only every 5 s, and takes it out at the second refusal.
_NOTICED_WITHIN_S, _REFUSALS = 6.0, 2
# A trial lasts until HAProxy next asks, and so costs several requests. They are rarer for that.
_FIRST_TRIAL_S = 10.0
# The peers have room if they would be no busier than this without the ejected replica.
_ROOMY = 0.9
_MEMORY = 1000


class Post(NamedTuple):
    """What one replica tells the others."""

    at: float
    # All its outcomes, and roughly its last thousand.
    total: Counts
    lately: Counts
    # The requests that it has lately held or queued, how many it admits, and when it last had to
    # refuse one or let one time out.
    load: float
    limit: int
    overloaded_at: float
    # Since when it has been ejected.
    out_since: float | None


class BoardDown(Exception):
    """The store of the posts does not answer."""


class Board(Protocol):
    """Where the replicas of one deployment leave their posts."""

    async def post(self, post: Post) -> None: ...

    async def others(self) -> dict[str, Post]: ...

    async def remove(self, replica: str) -> None: ...


class SelfEjector:
    """Judges the replica that it runs in. It runs on that replica's own event loop."""

    def __init__(
        self,
        name: str,
        board: Board,
        load: Callable[[], tuple[int, int]],
        wall_clock: Callable[[], float],
        log: EjectionLog,
    ) -> None:
        """`load` gives the requests that the replica holds or queues, and how many it admits."""
        self.health, self.log = Health(name), log
        self._board, self._load, self._wall_clock = board, load, wall_clock
        self._loop = asyncio.get_running_loop()
        self._detector = OutlierDetector(self, _FIRST_TRIAL_S)
        self._total = self._lately = Counts()
        self._mean_load = Recent(memory=8)
        # When the latest request that counted ended. Those that overlap it may share its fate.
        self._counted_at = self._failed_at = self._overloaded_at = -math.inf
        self._out_since: float | None = None
        # The peers' posts, and when they were read.
        self._peers: dict[str, Post] = {}
        self._read_at = -math.inf
        self._refusals, self._changed = 0, asyncio.Event()
        self._watch = STATS.watch("self ejection", self._describe)
        self._task = Context().run(self._loop.create_task, self._keep_posting())

    # Requests.

    async def admit(self) -> Watched:
        """For a request that comes while the replica is ejected, as HAProxy has not yet noticed.

        HAProxy prefers the replica with the fewest open requests. So the request is held until it
        has noticed, and the others go elsewhere meanwhile.
        """
        until, refusals = self._loop.time() + _NOTICED_WITHIN_S, self._refusals + _REFUSALS
        while self.is_out() and self._refusals < refusals and self._loop.time() < until:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _TICK_S)
        watched = Watched(self.health, "", None, None, self._loop.time())
        pause_s, was_out = self.health.pause_s, self.is_out()
        self._detector.watch(watched)
        if was_out:
            # It was not a trial, and must not put the next one off.
            self.health.pause_s = pause_s
        return watched

    def ended(self, outcome: Outcome, seconds: float, tie: str, watched: Watched | None) -> None:
        has_failed, now = HAS_FAILED.get(outcome.kind), self._loop.time()
        if has_failed:
            self._failed_at, self.health.latest_error = now, outcome.error
        counts = has_failed is not None and now - seconds >= self._counted_at
        if counts:
            self._counted_at, self._total = now, self._total.plus(bool(has_failed))
            self._lately = self._lately.plus(bool(has_failed), 1 - 1 / _MEMORY)
        if not watched and counts and self.health.state == "in" and (has_failed or self.health.run):
            self._detector.watch(watched := Watched(self.health, "", None, tie, now - seconds))
        if watched:
            self._detector.answered(watched, has_failed, now)

    def overloaded(self) -> None:
        self._overloaded_at = self._wall_clock()

    # HAProxy's health check.

    def is_out(self) -> bool:
        health, now = self.health, self._loop.time()
        is_leased = now < health.out_until and now - self._read_at < _STALE_S
        return is_leased and (not health.serves_some or self._do_peers_have_room())

    def fails_a_check(self) -> bool:
        if is_out := self.is_out():
            self._refusals += 1
            self.changed(self.health)
        return is_out

    def _do_peers_have_room(self) -> bool:
        """If not, what this replica still serves would otherwise wait or be lost."""
        peers = [each for each in self._peers.values() if each.out_since is None]
        since = self._wall_clock() - _STALE_S
        load = sum(each.load for each in peers) + self._mean_load.mean
        has_slots = load < _ROOMY * sum(each.limit for each in peers)
        return has_slots and all(each.overloaded_at < since for each in peers)

    def _describe(self) -> dict[str, Any]:
        ejected = self.log.describe(self._detector.ejected.values())
        return {"ejects": self.log.is_on, "ejected": ejected}

    async def close(self) -> None:
        """A replica that drains is no peer. Any that is ejected may now have to come back."""
        self.stop()
        with suppress(BoardDown):
            await self._board.remove(str(self.health.key))

    def stop(self) -> None:
        self._read_at, self._watch.read = -math.inf, None
        self._loop.call_soon_threadsafe(self._task.cancel)

    # The board.

    async def _keep_posting(self) -> None:
        posted, posted_at = None, -math.inf
        while True:
            with _log.contained("sharing a replica's outcomes"), suppress(BoardDown):
                (held, limit), now = self._load(), self._loop.time()
                self._mean_load.add(held)
                if (
                    state := (self._total, self._out_since)
                ) != posted or now - posted_at > _HEARTBEAT_S:
                    posted, posted_at = state, now
                    figures = self._mean_load.mean, limit, self._overloaded_at, self._out_since
                    await self._board.post(
                        Post(self._wall_clock(), self._total, self._lately, *figures)
                    )
                is_in_doubt = self.health.state != "in" or now - self._failed_at < _HEARTBEAT_S
                if is_in_doubt or now - self._read_at > _COUNTED_EVERY_S:
                    await self._read()
            await asyncio.sleep(self._tick_s())

    def _tick_s(self) -> float:
        return max(_TICK_S, len(self._peers) / _MOST_POSTS_A_SECOND)

    async def _read(self) -> None:
        posts, now = await self._board.others(), self._loop.time()
        since = self._wall_clock() - _STALE_S - len(posts) / _MOST_POSTS_A_SECOND
        # What the peers did before this replica began to fail must not count as done meanwhile.
        began_at = self.health.run.since if self.health.run else math.inf
        before = self._peers if self._read_at >= began_at + self._tick_s() else {}
        self._peers = peers = {name: post for name, post in posts.items() if post.at > since}
        self._read_at = now
        sound = {name: post for name, post in peers.items() if post.out_since is None}
        meanwhile = (post.total.less(before[n].total) for n, post in sound.items() if n in before)
        lately = (post.lately for post in sound.values())
        self._detector.hear_of_peers(self.health, _sum_of(meanwhile), _sum_of(lately))
        # Half of the replicas may be out. Those that went out first stay so.
        own = self._out_since or math.inf, str(self.health.key)
        earlier = sum((p.out_since or math.inf, n) < own for n, p in peers.items() if p.out_since)
        may_eject = self.log.is_on and earlier < (len(peers) + 1) // 2
        self._detector.resize((len(peers) + 1) * self.log.is_watching, may_eject)
        for name in posts.keys() - peers.keys():
            await self._board.remove(name)

    # What the detector decides.

    def ejected(self, health: Health) -> None:
        self._out_since = self._wall_clock()
        self.log.ejected(health, 1)

    def kept(self, health: Health) -> None:
        self.log.kept(health)

    def returned(self, health: Health) -> None:
        self._out_since = None
        self.log.returned(health, 0)

    def changed(self, health: Health) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _sum_of(counts: Any) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))
