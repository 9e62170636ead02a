"""Takes one of the replicas that a router offers, or waits until it is worth asking again.

The user's router still says which replicas a request may go to, in rounds. `select` judges each
offer, and `pause` runs between rounds in place of Ray's sleep.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from serve_ext._routing.board import Board, Replica
from serve_ext._routing.prober import Observer, Prober

# Ray's default router widens its pool at most twice: same node, same zone, anywhere.
_POOLS = 3
# Another router is asked again until it has offered each of its replicas about this often.
_REPEATS = 5
_MAX_ROUNDS = 100
_ASKED_PER_PAUSE = 16
_LONG_WAIT_S = 1.0


@dataclass
class Search:
    """One request's hunt for a replica."""

    since: float
    # Where the router draws its offers from at random, if that is known. Any of these will do.
    pool: Collection[Hashable] | None = None
    found: bool = False
    seen: int = 0
    timeouts: int = 0
    # Since the last sleep:
    rounds: int = 0
    offered: dict[Hashable, Replica] = field(default_factory=dict)
    repeats: int = 0


class Dispatcher:
    def __init__(
        self,
        board: Board,
        prober: Prober,
        observer: Observer,
        fallback_s: Callable[[int], float],
        waiting: Callable[[], int],
    ) -> None:
        self._board = board
        self._loop = board.loop
        self._prober = prober
        self._observer = observer
        self._fallback_s = fallback_s
        self._waiting = waiting

    async def select(self, search: Search, offer: Iterable[Hashable]) -> Hashable | None:
        board, now = self._board, self._loop.time()
        replicas = board.look_up(offer)
        self._note(search, replicas)
        for replica in replicas:
            if self._needs_probe(replica, now):
                self._prober.probe(replica)

        while not (best := self._best(search, replicas)):
            due = [replica.due for replica in replicas if replica.due]
            # Waiting for a probe only serves to honour a preference.
            if not due or self._anywhere(search):
                return None
            await board.sleep(search.since, board.news, self._prober.options.max_s, due)

        search.found = True
        # The send follows on the next turn of the loop, unless the request was cancelled.
        self._loop.call_soon(self._loop.call_soon, self._release, best, best.claim())
        board.file(best)
        return best.key

    def passes_over(self, search: Search, offer: Iterable[Hashable]) -> bool:
        """Whether to ask again at once, unseen by Ray, which warns of every 50th vain attempt."""
        if search.rounds == 1 or search.pool is not None:
            return False
        board, now = self._board, self._loop.time()
        replicas = board.look_up(offer)
        if any(each.key in board.free or self._needs_probe(each, now) for each in replicas):
            return False
        self._note(search, replicas)
        return True

    async def pause(self, search: Search) -> None:
        if search.rounds and not self._worth_another_round(search):
            self._ask_around(search)
            self._explain(search)
            timeout_s = self._fallback_s(search.timeouts)
            if not await self._board.sleep(search.since, search.seen, timeout_s):
                search.timeouts += 1
            search.rounds, search.repeats, search.offered = 0, 0, {}
        search.rounds += 1
        search.pool, search.seen = None, self._board.news

    def _note(self, search: Search, replicas: list[Replica]) -> None:
        for replica in replicas:
            search.repeats = search.repeats + 1 if replica.key in search.offered else 0
            search.offered[replica.key] = replica
            self._board.file(replica)

    def _needs_probe(self, replica: Replica, now: float) -> bool:
        if replica.key in self._board.unsure:
            return not replica.fresh(now)
        # Passed over for its silence, with nothing in flight that could end it.
        return not replica.own and self._silent(replica, now)

    def _silent(self, replica: Replica, now: float) -> bool:
        unanswered_s = replica.unanswered_s(now)
        options = self._prober.options
        return unanswered_s > 0 and unanswered_s > replica.deadline.seconds(options, now)

    def _best(self, search: Search, replicas: list[Replica]) -> Replica | None:
        board, now = self._board, self._loop.time()
        best = min(
            (replica for replica in replicas if replica.key in board.free),
            key=lambda replica: (self._silent(replica, now), replica.load),
            default=None,
        )
        if search.pool is not None and (best is None or self._silent(best, now)):
            for other in board.among(board.free, search.pool):
                if not other.has_room(now):
                    board.file(other)
                elif not self._silent(other, now):
                    return other
                else:
                    best = best or other
        return best

    def _release(self, replica: Replica, claim: int) -> None:
        if replica.release(claim):
            self._board.file(replica)

    def _anywhere(self, search: Search) -> bool:
        return search.pool is not None and len(search.pool) >= len(self._board.replicas)

    def _worth_another_round(self, search: Search) -> bool:
        if not (self._board.free or self._board.unsure) or not search.offered:
            return False
        if search.pool is not None:
            return search.rounds < _POOLS and not self._anywhere(search)
        if len(search.offered) >= len(self._board.replicas):
            return False
        return search.rounds < _MAX_ROUNDS and search.repeats < _REPEATS * len(search.offered)

    def _ask_around(self, search: Search) -> None:
        """Make sure that we hear of it when one of the request's replicas has a slot."""
        board, now = self._board, self._loop.time()
        # A router that offers nothing may be hiding the replicas that it believes to be full.
        pool = search.pool or (() if search.offered else board.replicas)
        replicas = chain(search.offered.values(), board.among(board.unsure, pool))
        unsure = (replica for replica in replicas if replica.key in board.unsure)
        for replica in islice(unsure, _ASKED_PER_PAUSE):
            if replica.keeps_line and replica.shared() and replica.known(now):
                self._prober.join_line(replica, max(1, self._waiting()))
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
