"""The order in which waiting requests are served: in a router, at a replica and in a batch queue.

1. Priority. It is strict, except that each priority is owed a small share (deficit round robin:
   Shreedhar and Varghese, 1995). That share never overtakes an older, higher request.
2. Usefulness. A request that is too late is passed over. Those passed over go when nobody else
   waits, newest first, and so correct a wrong estimate. Only one that asks for it is refused.
3. Tenant. The one that has had the least of the model's time for its weight goes next
   (`accounts.py`). This level exists only from when the queue has met a tenant.
4. Age. The calls of a list count as coming one in each round, so that they take turns with other
   callers (self-clocked fair queueing: Golestani, 1994). While lists are being served, a single
   call goes first in the round (sparse flows first, as in RFC 8290).

No step walks all the requests or all the groups.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextvars import Context
from functools import partial
from itertools import chain, count, islice, takewhile
from typing import Any, Generic, Literal, Protocol

from serve_ext._core.accounts import Accounts
from serve_ext._core.fair_line import FairLine
from serve_ext._core.overload import Losses, Outlook, budget_s, is_near_its_deadline
from serve_ext._core.request import NO_TERMS, NORMAL, PRIORITIES, Terms
from serve_ext._core.tenants import Prices
from serve_ext._core.waiter import Lane, Line, W, Waiter, position
from serve_ext._log import contained

Outcome = Literal["passed_over", "refused", "late"]
# Counts one request, which has these terms.
Report = Callable[[Outcome, Terms], None]

SHARE = 1 / 16
# A request that finds a free slot has left by then. So it is tried, whatever the estimates say.
_TRIED_FOR_S = 0.02
_DRAIN_MEMORY_S = 2.0


class Timer(Protocol):
    """An event loop, as far as the queue needs one."""

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any: ...


class WaitQueue(Generic[W]):
    """The requests that wait for one router, replica or batched function."""

    def __init__(
        self,
        timer: Timer,
        clock: Callable[[], float],
        report: Report | None,
        refuse: Callable[[W], None] | None = None,
    ) -> None:
        """Without a `report`, admission is switched off, and losses change no order."""
        self.size = 0
        # For each priority.
        self.waiting = [0] * len(PRIORITIES)
        self.groups: dict[Hashable, dict[Lane, Line[W]]] = {}
        self.losses = Losses()
        # What a request of each tenant costs. Its owner may put what it has measured here.
        self.price: Callable[[str], float] = Prices()
        # For each priority, once any request has named a tenant.
        self.accounts: list[Accounts] | None = None
        self._timer, self._clock, self._report, self._refuse = timer, clock, report, refuse
        self._owed = [0.0] * len(PRIORITIES)
        self._numbers = count(1)
        # How many of the waiting requests are items of a `serve_ext.map`.
        self.in_maps = 0
        self._round = self._served = 0
        self._has_deadlines = False
        # While there are several groups: their lines, by the position of the first in each.
        self._heaps: dict[tuple[bool, int], list[tuple[Any, int, Line[W]]]] | None = None
        # How quickly it moves while requests wait: two sums that decay exponentially.
        self._drained = self._busy_s = self._drained_at = 0.0
        self._checks: dict[W, Any] = {}
        # Until then, a request that was shed would still be waiting.
        self._shed_until = -math.inf

    # Coming and going.

    def add(self, request: W, is_retry: bool = False) -> None:
        terms = request.terms
        if not self.size:
            self._drained_at = self._clock()
        if not is_retry:
            request.turn, request.number = self._round, next(self._numbers)
        if self.accounts or terms.tenant:
            self._join(request)
        if terms.deadline < math.inf:
            self._has_deadlines = True
            if terms.shed and self._refuse:
                ahead = sum(self.waiting[: terms.priority + 1])
                ahead = 0 if is_retry else ahead if request.flow else ahead - self.in_maps
                if self.accounts and (payer := request.account and request.account.payer):
                    rivals = self.accounts[terms.priority].waiting_weight / payer.weight
                    own_share = sum(self.waiting[: terms.priority]) + payer.waiting * rivals
                    ahead = min(ahead, math.ceil(own_share))
                self._check_in(_TRIED_FOR_S, request, self._served + max(0, ahead))
        if flow := request.flow:
            if not is_retry:
                # The half puts it behind the single calls of its round.
                request.turn = flow.turn = max(flow.turn + 1, self._round + 0.5)
            self.in_maps += 1
        line = request.line = self._line_for(request, (terms.priority, False, flow))
        line[request] = None
        if self._heaps is not None and request.account and request.account.waiting == 1:
            # The line may have a new first request, from before the old one.
            self._index_again(line)
        if is_retry:
            # Its old position is behind only those that are older still, such as other retries.
            older = list(takewhile(lambda each: each.since < request.since, line))
            for each in (request, *reversed(older)):
                line.put_first(each)
        self.waiting[terms.priority] += 1
        self.size += 1

    def add_all(self, requests: Iterable[W]) -> None:
        """As `add` for each. A run of requests of one group, with no terms, takes one step."""
        line, group, run, turn = None, None, 0, self._round
        for request in requests:
            is_usual = request.terms is NO_TERMS and request.flow is None and not self.accounts
            if is_usual and line is not None and request.group is group:
                request.turn, request.number, request.line = turn, next(self._numbers), line
                line[request] = None
                run += 1
            else:
                self.add(request)
                line, group = request.line if is_usual else None, request.group
        self.waiting[NORMAL] += run
        self.size += run

    def serve(self, requests: Collection[W], now: float) -> None:
        """Remove requests that are to be worked on together. Some may have left already."""
        had_lists = self.in_maps
        for request in requests:
            request.started_at = now
        served = self._remove_in_turn(requests) if self.accounts else self._remove(requests)
        self._served += (total := sum(served))
        gap_s, self._drained_at = max(0.0, now - self._drained_at), now
        if self.size or gap_s > _TRIED_FOR_S:
            kept = math.exp(-gap_s / _DRAIN_MEMORY_S)
            self._drained, self._busy_s = self._drained * kept + total, self._busy_s * kept + gap_s
        if had_lists and total:
            self._advance_the_round(requests)
        if self.size:
            self._settle_shares(served, total)
        else:
            self._emptied()

    def skip(self, terms: Terms) -> None:
        """A request is served without having come here. Its tenant is no newcomer from now on."""
        if terms.tenant:
            account = self._accounts()[terms.priority].open(terms.tenant, terms.weight)
            account.payer = account.payer if account.waiting else account

    def leave(self, request: W, has_given_up: bool) -> None:
        """A request goes unserved. Nothing happens if it has left already."""
        if request.line is not None:
            self._remove([request])
            if has_given_up:
                self._lost(request, self._clock())
            if not self.size:
                self._emptied()

    def refuse(self, request: W, answer: Callable[[W], None] | None = None) -> None:
        """`answer` takes the position of the one for a request that is shed."""
        answer = answer or self._refuse
        assert answer is not None
        self.leave(request, has_given_up=False)
        self._count("refused", request)
        answer(request)

    def ended(self, request: W, now: float, has_given_up: bool) -> None:
        """The work for a request that was served is over."""
        if request.since < request.terms.deadline < now:
            self._count("late", request)
        # Cancelled work frees its slot, so a queue can lose everyone while nobody leaves it.
        waited_s, ran_s = request.started_at - request.since, now - request.started_at
        if has_given_up and self.size and waited_s > ran_s:
            self._lost(request, now)

    # Who is next.

    def next(self, group: Hashable = None) -> W | None:
        return next(iter(self.upcoming(1, group)), None)

    def upcoming(self, most: int, group: Hashable = None) -> list[W]:
        """The requests of a group that should go next, in order."""
        if not (lines := self.groups.get(group)):
            return []
        outlook = self._outlook()
        if len(lines) == 1 and not outlook:
            (line,) = lines.values()
            if not line.lane[1]:
                return list(islice(line.in_order(), most))
        in_time: dict[int, list[W]] = {}
        for line in sorted(lines.values(), key=_passed_first):
            in_time.setdefault(line.lane[0], []).extend(self._in_time(line, most, outlook))
        merged = _in_turn if self.accounts else partial(sorted, key=position)
        queues = {priority: deque(merged(each)) for priority, each in in_time.items()}
        chosen = list(islice(self._by_priority(queues), most))
        if len(chosen) == most:
            return chosen
        passed = (each for each in self.groups[group].values() if each.lane[1])
        newest = (islice(reversed(each), most) for each in sorted(passed, key=_passed_first))
        taken = set(chosen)
        spare = [request for request in chain(*newest) if request not in taken]
        plausible = [each for each in spare if not (outlook and outlook.is_hopeless(each))]
        # An estimate may be wrong, so something always goes.
        return ((chosen + plausible) or spare)[:most]

    def leaders(self) -> list[W]:
        """The first request of each priority, from whatever group. The best comes first."""
        outlook, heads = self._outlook(), list(self._heads())
        late = {head for head in heads if outlook and outlook.is_late(head)}
        rivals = [head for head in heads if head not in late]

        def rank(head: W) -> tuple[Any, ...]:
            is_due = _is_due(head, self._owed, rivals)
            return head in late, not is_due, head.terms.priority, _position(head)

        return sorted(heads, key=rank) if len(heads) > 1 else heads

    def oldest(self, group: Hashable) -> float:
        """When the request came that has waited longest in that group."""
        return min([next(iter(line)).since for line in self.groups[group].values()])

    def size_of(self, group: Hashable) -> int:
        return sum(map(len, self.groups.get(group, {}).values()))

    def least_urgent(self, *groups: Hashable) -> W | None:
        """The newest request of the lowest priority, in these groups or else in any.

        It is of the tenant that is the furthest over its share.
        """
        lines = (line for group in groups or self.groups for line in self.groups[group].values())
        last = (line.least_urgent() for line in lines)
        return max(last, key=lambda r: (r.terms.priority, self._finish(r), r.number), default=None)

    def to_displace(self, terms: Terms) -> W | None:
        """The queue is full. Returns the request to refuse in place of one with these terms."""
        accounts = self._accounts()[terms.priority] if self.accounts or terms.tenant else None
        if not (last := self.least_urgent()) or last.terms.priority != terms.priority:
            return last if last and last.terms.priority > terms.priority else None
        if not (accounts and last.account):
            return None
        payer = accounts.payer_for(terms.tenant, terms.weight)
        own = accounts.finish_of(payer, self.price(terms.tenant), more=1)
        return last if payer is not last.account.payer and self._finish(last) > own else None

    def __iter__(self) -> Iterator[W]:
        """Yields the waiting requests in no particular order."""
        return (each for lines in self.groups.values() for line in lines.values() for each in line)

    # The lines.

    def _line_for(self, request: W, lane: Lane) -> Line[W]:
        if (lines := self.groups.get(request.group)) is None:
            lines = self.groups[request.group] = {}
        is_fair = self.accounts and not lane[1]
        if (line := lines.get(lane := (lane[0], False, None) if is_fair else lane)) is None:
            line = FairLine(self.accounts[lane[0]]) if self.accounts and is_fair else Line()
            line.lane, lines[lane] = lane, line
            if self._heaps is not None:
                self._index(line, request)
        return line

    def _close(self, line: Line[W], group: Hashable) -> None:
        del (lines := self.groups[group])[line.lane]
        if not lines:
            del self.groups[group]

    def _remove(self, requests: Collection[W]) -> list[int]:
        """Returns how many of each priority were still here."""
        removed = [0] * len(PRIORITIES)
        if self.in_maps or self._checks or self.accounts:
            for request in requests:
                if self.accounts and request.account and request.line is not None:
                    self.accounts[request.terms.priority].leave(request.account)
                self.in_maps -= request.flow is not None and request.line is not None
                if check := self._checks.pop(request, None):
                    check.cancel()
        for request in requests:
            if (line := request.line) is not None:
                del line[request]
                request.line = None
                removed[line.lane[0]] += 1
                if not line:
                    self._close(line, request.group)
        for priority, gone in enumerate(removed):
            if gone:
                self.size -= gone
                self.waiting[priority] -= gone
                self._owed[priority] *= bool(self.waiting[priority])
        return removed

    def _emptied(self) -> None:
        self._has_deadlines, self._heaps = False, None
        # A queue that is empty because it sheds has not caught up with its load.
        if self.losses.occasions and self._clock() >= self._shed_until:
            self.losses.forget()

    def _index(self, line: Line[W], first: W) -> None:
        assert self._heaps is not None
        heapq.heappush(self._heaps[line.lane[1], line.lane[0]], (_position(first), id(line), line))

    def _index_again(self, line: Line[W]) -> None:
        assert self._heaps is not None
        self._index(line, next(line.in_order()))
        if len(self._heaps[line.lane[1], line.lane[0]]) > 4 * len(self.groups):
            self._heaps = None

    def _heads(self) -> Iterator[W]:
        """For each priority, the first that is in time and the first that has been passed over."""
        if self._heaps is None:
            self._heaps = {(passed, at): [] for passed in (False, True) for at in range(3)}
            for line in (line for lines in self.groups.values() for line in lines.values()):
                self._index(line, next(line.in_order()))
        outlook = self._outlook()
        for heap in self._heaps.values():
            # An entry is brought up to date only when it reaches the top.
            while heap:
                indexed, _, line = heap[0]
                if outlook and not line.lane[1]:
                    self._in_time(line, 1, outlook)
                if not line:
                    heapq.heappop(heap)
                elif _position(first := next(line.in_order())) != indexed:
                    heapq.heapreplace(heap, (_position(first), id(line), line))
                else:
                    yield first
                    break
        if len(self.groups) < 2:
            self._heaps = None

    def _advance_the_round(self, served: Collection[W]) -> None:
        if first := min(self._heads(), key=position, default=None):
            has_moved = first.flow and any(each.flow and each.turn <= first.turn for each in served)
            # Unless the lists have moved, those who come from now on go behind one call of each.
            reached = math.floor(first.turn) + (not has_moved)
        else:
            reached = math.ceil(max(each.turn for each in served))
        self._round = max(self._round, reached)

    # Tenants.

    def _accounts(self) -> list[Accounts]:
        if not self.accounts:
            waiting = sorted(self, key=lambda each: each.number)
            self.accounts = [Accounts(self.price) for _ in PRIORITIES]
            self.groups, self._heaps = {}, None
            for request in waiting:
                assert request.line is not None
                self._join(request)
                request.line = self._line_for(request, request.line.lane)
                request.line[request] = None
        return self.accounts

    def _join(self, request: W) -> None:
        accounts, terms = self._accounts()[request.terms.priority], request.terms
        request.account = accounts.open(terms.tenant, terms.weight)
        accounts.join(request.account)

    def _remove_in_turn(self, requests: Collection[W]) -> list[int]:
        """As `_remove`, and each request's tenant is charged for it."""
        served = [(each, each.line, each.account) for each in requests if each.line is not None]
        removed = self._remove(requests)
        for request, line, account in served:
            assert self.accounts and account
            before = (accounts := self.accounts[request.terms.priority]).revaluations
            accounts.charge(account)
            self._heaps = self._heaps if accounts.revaluations == before else None
            if isinstance(line, FairLine):
                line.file(account)
        return removed

    def _finish(self, request: W) -> float:
        if not (self.accounts and (account := request.account)):
            return 0.0
        accounts = self.accounts[request.terms.priority]
        return accounts.finish_of(account.payer, self.price(account.tenant))

    # Priority.

    def _by_priority(self, queues: dict[int, deque[W]]) -> Iterator[W]:
        owed = self._owed[:]
        while len(firsts := [queue[0] for queue in queues.values() if queue]) > 1:
            due = (first for first in firsts if _is_due(first, owed, firsts))
            priority = next(due, firsts[0]).terms.priority
            owed[priority] -= 1
            yield queues[priority].popleft()
        yield from chain(*queues.values())

    def _settle_shares(self, served: list[int], total: int) -> None:
        for priority, own in enumerate(served):
            if self.waiting[priority]:
                # A whole batch may go on one request's credit, and is then paid off. No more is
                # held against a priority, as it may have been served because nobody else waited.
                owed = self._owed[priority] + SHARE * total - own
                owed = max(owed, -own) if own else owed
                # Credit that could not be used must not pile up, or it would be spent in one burst.
                self._owed[priority] = min(owed, 1 + SHARE * total)

    # Usefulness.

    def _outlook(self) -> Outlook | None:
        """Returns what decides which requests are late, or None if none can be."""
        if self._has_deadlines or self.losses.occasions:
            return self.losses.outlook(self._served, self._clock())
        return None

    def _in_time(self, line: Line[W], most: int, outlook: Outlook | None) -> list[W]:
        """The first of a line that are not late. Those before them are passed over."""
        if not outlook:
            return list(islice(line.in_order(), most))
        if line.lane[1]:
            # One that was passed over is back in its old position once the reason has gone.
            return list(islice(takewhile(lambda each: not outlook.is_late(each), line), most))
        useful: list[W] = []
        late: list[W] = []
        for request in line.in_order():
            if len(useful) == most:
                break
            (late if outlook.is_late(request) else useful).append(request)
        for request in late:
            del line[request]
            passed = request.line = self._line_for(request, (line.lane[0], True, None))
            passed[request] = None
            self._count("passed_over", request)
        if late and not line:
            self._close(line, late[0].group)
        return useful

    def _lost(self, request: W, now: float) -> None:
        if self._report:
            hung_up = not is_near_its_deadline(request, now)
            self.losses.lost(now - request.since, hung_up, self._served, now)

    def _count(self, outcome: Outcome, request: W) -> None:
        if self._report:
            self._report(outcome, request.terms)

    def _check_in(self, delay_s: float, request: W, ordinal: int) -> None:
        self._checks[request] = self._timer.call_later(
            delay_s, self._shed_if_too_late, request, ordinal, context=Context()
        )

    def _shed_if_too_late(self, request: W, ordinal: int) -> None:
        """Refuse the request if it cannot start in time, and otherwise look again later.

        `ordinal` is how many requests will have been served when its turn comes.
        """
        del self._checks[request]
        with contained("shedding a request"):
            outlook = self.losses.outlook(self._served, now := self._clock())
            last_chance = outlook.last_chance(request)
            ahead = max(0, min(ordinal - self._served, self.size - 1))
            if now + (self._drained and ahead * self._busy_s / self._drained) <= last_chance:
                self._check_in(max(last_chance - now, _TRIED_FOR_S), request, ordinal)
            else:
                self.losses.lost(budget_s(request), False, self._served, now)
                self._shed_until = max(self._shed_until, request.terms.deadline)
                self.refuse(request)


def _position(request: Waiter) -> tuple[float, float, int]:
    """Orders the first requests of several lines."""
    return request.account.payer.counter if request.account else 0.0, request.turn, request.number


def _in_turn(requests: list[W]) -> list[W]:
    """Those that were passed over come first in the list. They stay so if their tenant is due."""
    waiting = [each for each in requests if isinstance(each.line, FairLine)]
    due = _position(waiting[0])[0] if waiting else math.inf
    back = [each for each in requests if not isinstance(each.line, FairLine)]
    early = [each for each in back if _position(each)[0] <= due]
    return [*early, *waiting, *(each for each in back if _position(each)[0] > due)]


def rank_of(request: Waiter) -> tuple[Any, ...]:
    """Orders the first requests of several groups."""
    return request.terms.priority, _position(request)


def _passed_first(line: Line[Any]) -> tuple[int, bool]:
    return line.lane[0], not line.lane[1]


def _is_due(request: Waiter, owed: Sequence[float], rivals: Iterable[Waiter]) -> bool:
    priority = request.terms.priority
    higher = (rival for rival in rivals if rival.terms.priority < priority)
    return owed[priority] >= 1 and all(request.since <= rival.since for rival in higher)
