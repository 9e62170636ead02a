"""Takes one of the replicas that a router offers, or waits until it is worth asking again.

The user's router still says which replicas a request may go to, in rounds. `select` judges each
offer. Between rounds, in place of Ray's sleep, `pause` runs for Ray's default router, whose offers
cost nothing, and `pace` for any other.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from serve_ext._routing.policy import pacing
from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.prober import Observer, Prober

# Ray's default router widens its candidates at most twice: same node, same zone, anywhere.
_WIDENINGS = 3
_ASKED_PER_PAUSE = 16
_LONG_WAIT_S = 1.0
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S = 0.001


@dataclass
class Search:
    """The state of one request's search for a replica."""

    since: float
    # Searches are woken in this order.
    turn: float
    # The set from which Ray's default router draws its offers at random. Any member will do.
    candidates: Collection[Hashable] | None = None
    found: bool = False
    seen: int = 0
    timeouts: int = 0
    rounds: int = 0
    offered: dict[Hashable, Replica] = field(default_factory=dict)
    repeats: int = 0
    # The router's latest offer, when it was made, and how long stock Ray would sleep after it.
    latest: list[Replica] = field(default_factory=list)
    offered_at: float = 0.0
    backoff_s: float = 0.0


class Dispatcher:
    """Gives each request a replica with a free slot, or makes it wait for one."""

    def __init__(
        self,
        pool: ReplicaPool,
        prober: Prober,
        observer: Observer,
        fallback_s: Callable[[int], float],
        waiting: Callable[[], int],
    ) -> None:
        self._pool = pool
        self._loop = pool.loop
        self._prober = prober
        self._observer = observer
        self._fallback_s = fallback_s
        self._waiting = waiting

    async def select(self, search: Search, offer: Iterable[Hashable]) -> Hashable | None:
        pool = self._pool
        replicas = pool.look_up(offer)
        self._note(search, replicas)
        self._probe_doubtful(replicas)
        while not (best := self._best(search, replicas)):
            due = [replica.due for replica in replicas if replica.due]
            # A probe is worth waiting for only if the router prefers that replica to others.
            if not due or self._anywhere(search):
                return None
            await pool.sleep(search.turn, pool.version, self._prober.options.max_s, due)

        search.found = True
        # The send follows on the next turn of the loop, unless the request was cancelled.
        self._loop.call_soon(self._loop.call_soon, self._release, best, best.claim())
        pool.reindex(best)
        return best.key

    def take_at_once(self, offer: Iterable[Hashable]) -> Hashable | None:
        """The best of the offer, if it is free and answers. The caller must assign it this turn."""
        now = self._loop.time()
        self._probe_doubtful(replicas := self._pool.look_up(offer))
        ready = [each for each in replicas if each.has_room(now) and not self._silent(each, now)]
        if not ready:
            return None
        best = min(ready, key=lambda replica: replica.load)
        # Each assignment ends one claim, which must not be another request's.
        best.claim()
        return best.key

    async def wait_for(self, key: Hashable) -> None:
        """Until this one replica has room, or has gone."""
        now = self._loop.time()
        search = Search(now, now)
        while key in self._pool.replicas and await self.select(search, [key]) is None:
            await self._sleep(search, self._pool.version)

    async def pause(self, search: Search) -> None:
        if search.rounds and not self._worth_another_round(search):
            await self._sleep(search, search.seen)
            search.rounds, search.offered = 0, {}
        self._begin_round(search)

    async def pace(self, search: Search) -> list[Hashable]:
        """Wait until the router may be called again, or return free replicas of its last offer."""
        pool, longest_s = self._pool, self._fallback_s(pacing.MOST_DOUBLINGS)
        gap_s = pacing.gap_s(
            self._prober.round_trip_s, search.repeats, len(search.offered), longest_s
        )
        due = search.offered_at + max(gap_s, search.backoff_s)
        while search.rounds:
            now = self._loop.time()
            for replica in search.latest:
                pool.reindex(replica)
            free = [replica.key for replica in search.latest if replica.key in pool.free]
            # Stock Ray, too, acts on an offer for as long as a probe may take.
            if free and now <= due + self._prober.options.max_s:
                return free
            may_help = (pool.free or pool.unsure) and (search.latest or search.seen != pool.version)
            if not (may_help or now - search.offered_at >= _LONG_WAIT_S):
                await self._sleep(search, pool.version)
            elif now < due:
                await self._sleep(search, pool.version, max(due - now, _SHORTEST_SLEEP_S))
            else:
                break
        self._begin_round(search)
        return []

    def _begin_round(self, search: Search) -> None:
        search.rounds += 1
        search.candidates, search.seen = None, self._pool.version
        search.latest, search.offered_at, search.backoff_s = [], self._loop.time(), 0.0

    async def _sleep(self, search: Search, seen: int, timeout_s: float | None = None) -> None:
        self._ask_around(search)
        self._explain(search)
        if timeout_s is not None:
            await self._pool.sleep(search.turn, seen, timeout_s)
        elif not await self._pool.sleep(search.turn, seen, self._fallback_s(search.timeouts)):
            search.timeouts += 1

    def _note(self, search: Search, replicas: list[Replica]) -> None:
        search.latest += replicas
        for replica in replicas:
            search.repeats = search.repeats + 1 if replica.key in search.offered else 0
            search.offered[replica.key] = replica
            self._pool.reindex(replica)

    def _probe_doubtful(self, replicas: list[Replica]) -> None:
        now = self._loop.time()
        for replica in replicas:
            if self._needs_probe(replica, now):
                self._prober.probe(replica)

    def _needs_probe(self, replica: Replica, now: float) -> bool:
        if replica.key in self._pool.unsure:
            return not replica.fresh(now)
        # Silence may only mean that no acknowledgement is coming, as over gRPC. A probe tells.
        return self._silent(replica, now) or replica.needs_recount(now)

    def _silent(self, replica: Replica, now: float) -> bool:
        unanswered_s = replica.unanswered_s(now)
        options = self._prober.options
        return unanswered_s > 0 and unanswered_s > replica.deadline.seconds(options, now)

    def _best(self, search: Search, replicas: list[Replica]) -> Replica | None:
        pool, now = self._pool, self._loop.time()
        best = min(
            (replica for replica in replicas if replica.key in pool.free),
            key=lambda replica: (self._silent(replica, now), replica.load),
            default=None,
        )
        if search.candidates is not None and (best is None or self._silent(best, now)):
            for other in pool.among(pool.free, search.candidates):
                if not other.has_room(now):
                    pool.reindex(other)
                elif not self._silent(other, now):
                    return other
                else:
                    best = best or other
        return best

    def _release(self, replica: Replica, claim: int) -> None:
        if replica.release(claim):
            self._pool.reindex(replica)

    def _anywhere(self, search: Search) -> bool:
        return search.candidates is not None and len(search.candidates) >= len(self._pool.replicas)

    def _worth_another_round(self, search: Search) -> bool:
        if not (self._pool.free or self._pool.unsure) or not search.offered:
            return False
        return search.rounds < _WIDENINGS and not self._anywhere(search)

    def _ask_around(self, search: Search) -> None:
        """Probe the request's replicas, or join their waitlists, so that a free slot wakes it."""
        pool, now = self._pool, self._loop.time()
        # A router that offers nothing may be hiding the replicas that it believes to be full.
        candidates = search.candidates or (() if search.offered else pool.replicas)
        replicas = chain(search.offered.values(), pool.among(pool.unsure, candidates))
        unsure = (replica for replica in replicas if replica.key in pool.unsure)
        for replica in islice(unsure, _ASKED_PER_PAUSE):
            if replica.has_waitlist and replica.frees_unseen(now) and replica.known(now):
                self._prober.join_waitlist(replica, max(1, self._waiting()))
            elif not replica.fresh(now):
                self._prober.probe(replica)

    def _explain(self, search: Search) -> None:
        now, replicas = self._loop.time(), search.offered.values()
        if now - search.since < _LONG_WAIT_S or not replicas:
            return
        # Time spent waiting for a replica to start, or to answer, has another cause.
        waited_s = now - max(search.since, *(replica.known_since for replica in replicas))
        answering = all(each.known(now) and not self._silent(each, now) for each in replicas)
        if waited_s >= _LONG_WAIT_S and answering:
            self._observer.replicas_full(waited_s)
