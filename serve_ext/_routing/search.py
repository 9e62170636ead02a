"""Takes one of the replicas that a router class offers, or waits until it is worth asking again.

The class says which replicas a request may go to, in rounds. Between rounds, in place of Ray's
sleep, `_pause` runs for Ray's default class, whose offers cost nothing, and `_pace` for any other.
"""

from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.prober import Prober

# Ray's default router widens its candidates at most twice: same node, same zone, anywhere.
_WIDENINGS = 3
_ASKED_PER_PAUSE = 16
_LONG_WAIT_S = 1.0
_MOST_DOUBLINGS = 30
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S = 0.001


class Offer(NamedTuple):
    """What a router class says in one round."""

    # The replicas' keys, the preferred ones first.
    ranks: Iterable[Iterable[Hashable]]
    # The set from which Ray's default class has drawn them at random. Any member will do.
    candidates: Collection[Hashable] | None = None
    # Whether stock Ray would sleep before the next round.
    backs_off: bool = False


@dataclass
class _Search:
    """The state of one request's search for a replica."""

    since: float
    # Searches are woken in this order.
    turn: float
    candidates: Collection[Hashable] | None = None
    seen: int = 0
    timeouts: int = 0
    rounds: int = 0
    offered: dict[Hashable, Replica] = field(default_factory=dict)
    # How many replicas have been offered again since the last new one.
    repeats: int = 0
    # The latest offer, when it was made, and how long stock Ray would sleep after it.
    latest: list[Replica] = field(default_factory=list)
    offered_at: float = 0.0
    backoff_s: float = 0.0


class Searcher:
    """Finds a replica with a free slot. The caller must assign it before it suspends."""

    def __init__(
        self,
        pool: ReplicaPool,
        prober: Prober,
        backoff_s: Callable[[int], float],
        waiting: Callable[[], int],
    ) -> None:
        self._pool, self._loop, self._prober = pool, pool.loop, prober
        self._backoff_s, self._waiting = backoff_s, waiting

    def take_at_once(self, keys: Iterable[Hashable]) -> Replica | None:
        """The best of them, if it is free and answers."""
        now = self._loop.time()
        self._probe_doubtful(replicas := self._pool.look_up(keys))
        ready = [each for each in replicas if each.has_room(now) and not self._silent(each, now)]
        return min(ready, key=lambda replica: replica.load, default=None)

    async def find(
        self, ask: Callable[[], Awaitable[Offer]], is_cheap: bool, waited_s: float, is_retry: bool
    ) -> Replica:
        now, backoffs = self._loop.time(), 0
        # Not by age, as the queue may have chosen a newer request. A retry keeps its place.
        search = _Search(now - waited_s, now - waited_s if is_retry else now)
        while True:
            if is_cheap:
                await self._pause(search)
            elif still_free := await self._pace(search):
                return still_free
            # Ray never shows a router class an empty list.
            while not self._pool.replicas:
                await self._sleep(search, self._pool.version)
            search.rounds += 1
            search.seen, search.latest, search.offered_at = (
                self._pool.version,
                [],
                self._loop.time(),
            )
            ranks, search.candidates, backs_off = await ask()
            for keys in ranks:
                if replica := await self._select(search, keys):
                    return replica
            # Ray sleeps from the second such round on.
            search.backoff_s = self._backoff_s(backoffs - 1) if backs_off and backoffs else 0.0
            backoffs += backs_off

    async def wait_for(self, key: Hashable) -> None:
        """Wait until this one replica has room, or has gone."""
        search = _Search(now := self._loop.time(), now)
        while key in self._pool.replicas and not await self._select(search, [key]):
            await self._sleep(search, self._pool.version)

    async def _select(self, search: _Search, keys: Iterable[Hashable]) -> Replica | None:
        pool = self._pool
        replicas = pool.look_up(keys)
        self._note(search, replicas)
        self._probe_doubtful(replicas)
        while not (best := self._best(search, replicas)):
            due = [replica.due for replica in replicas if replica.due]
            # A probe is worth waiting for only if the class prefers that replica to others.
            if not due or self._anywhere(search):
                return None
            await pool.sleep(search.turn, pool.version, self._prober.options.max_s, due)
        return best

    async def _pause(self, search: _Search) -> None:
        if search.rounds and not self._worth_another_round(search):
            await self._sleep(search, search.seen)
            search.rounds, search.offered = 0, {}

    async def _pace(self, search: _Search) -> Replica | None:
        """Wait until the class may be asked again, or return a free replica of its last offer.

        A call may be costly. So the gap grows exponentially from the probe that stock Ray makes
        between two calls: a class that goes through its replicas is not held up, and one that
        insists is soon left alone.
        """
        pool, doublings = self._pool, search.repeats / (len(search.offered) or 1)
        gap_s = self._prober.round_trip_s * (2.0 ** min(doublings, _MOST_DOUBLINGS) - 1)
        gap_s = min(gap_s, self._backoff_s(_MOST_DOUBLINGS))
        due = search.offered_at + max(gap_s, search.backoff_s)
        while search.rounds:
            now = self._loop.time()
            for replica in search.latest:
                pool.reindex(replica)
            free = next((each for each in search.latest if each.key in pool.free), None)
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
        return None

    async def _sleep(self, search: _Search, seen: int, timeout_s: float | None = None) -> None:
        self._ask_around(search)
        self._explain(search)
        if timeout_s is not None:
            await self._pool.sleep(search.turn, seen, timeout_s)
        elif not await self._pool.sleep(search.turn, seen, self._backoff_s(search.timeouts)):
            search.timeouts += 1

    def _note(self, search: _Search, replicas: list[Replica]) -> None:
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

    def _best(self, search: _Search, replicas: list[Replica]) -> Replica | None:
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

    def _anywhere(self, search: _Search) -> bool:
        return search.candidates is not None and len(search.candidates) >= len(self._pool.replicas)

    def _worth_another_round(self, search: _Search) -> bool:
        if not (self._pool.free or self._pool.unsure) or not search.offered:
            return False
        return search.rounds < _WIDENINGS and not self._anywhere(search)

    def _ask_around(self, search: _Search) -> None:
        """Probe the request's replicas, or join their waitlists, so that a free slot wakes it."""
        pool, now = self._pool, self._loop.time()
        # A router that offers nothing may be hiding the replicas that it believes to be full.
        candidates = search.candidates or (() if search.offered else pool.replicas)
        replicas = chain(search.offered.values(), pool.among(pool.unsure, candidates))
        unsure = (replica for replica in replicas if replica.key in pool.unsure)
        for replica in islice(unsure, max(_ASKED_PER_PAUSE, self._waiting())):
            self._ask_for_slots(replica, max(1, self._waiting()), now)

    def ask_after(self, replica: Replica, wants: int) -> None:
        """Make sure that the pool hears when this replica has room, though no search is waiting."""
        self._pool.reindex(replica)
        if replica.key in self._pool.unsure:
            self._ask_for_slots(replica, wants, self._loop.time())

    def _ask_for_slots(self, replica: Replica, wants: int, now: float) -> None:
        if replica.has_waitlist and replica.frees_unseen(now) and replica.known(now):
            self._prober.join_waitlist(replica, wants)
        elif not replica.fresh(now):
            self._prober.probe(replica)

    def _explain(self, search: _Search) -> None:
        now = self._loop.time()
        replicas = [each for each in search.offered.values() if not each.health.is_shut_out(now)]
        if now - search.since < _LONG_WAIT_S or not replicas:
            return
        # Time spent waiting for a replica to start, or to answer, has another cause.
        waited_s = now - max(search.since, *(replica.known_since for replica in replicas))
        answering = all(each.known(now) and not self._silent(each, now) for each in replicas)
        if waited_s >= _LONG_WAIT_S and answering:
            self._prober.report.replicas_full(waited_s)
