"""The order in which waiting requests are served. Each step costs the same however many wait.

Priorities are strict, except that each is owed a small share (deficit round robin: Shreedhar and
Varghese, 1995). That share only protects its place: it never overtakes an older, higher request.
Within one priority, the oldest goes first, and one that is too late is passed over. Nothing is
dropped here: those passed over go when nobody else waits, newest first, and so correct a wrong
estimate.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import Generic

from serve_ext._admission.policy.terms import PRIORITIES
from serve_ext._admission.policy.ticket import Outlook, T, Ticket

SHARE = 1 / 16


class _Class(Generic[T]):
    """One group's requests of one priority, oldest first."""

    def __init__(self) -> None:
        self.in_time: OrderedDict[Ticket[T], None] = OrderedDict()
        self.passed: OrderedDict[Ticket[T], None] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self.in_time or self.passed)


class Backlog(Generic[T]):
    """The requests that wait in one queue."""

    def __init__(self, on_pass_over: Callable[[Ticket[T]], None]) -> None:
        # For each priority.
        self.waiting = [0] * len(PRIORITIES)
        self._owed = [0.0] * len(PRIORITIES)
        self._groups: dict[Hashable, dict[int, _Class[T]]] = {}
        self._on_pass_over = on_pass_over

    def __len__(self) -> int:
        return sum(self.waiting)

    def add(self, ticket: Ticket[T], is_oldest: bool = False) -> None:
        classes, priority = self._groups.setdefault(ticket.group, {}), ticket.terms.priority
        if priority not in classes:
            classes[priority] = _Class()
        classes[priority].in_time[ticket] = None
        classes[priority].in_time.move_to_end(ticket, last=not is_oldest)
        self.waiting[priority] += 1

    def remove(self, ticket: Ticket[T]) -> bool:
        """False if it had left already."""
        classes, priority = self._groups.get(ticket.group, {}), ticket.terms.priority
        peers = classes.get(priority)
        if not (peers and (ticket in peers.in_time or ticket in peers.passed)):
            return False
        del (peers.in_time if ticket in peers.in_time else peers.passed)[ticket]
        if not peers:
            del classes[priority]
        if not classes:
            del self._groups[ticket.group]
        self.waiting[priority] -= 1
        if not self.waiting[priority]:
            self._owed[priority] = 0.0
        return True

    def serve(self, tickets: Collection[Ticket[T]]) -> int:
        """Returns how many of them had not left already."""
        served = [0] * len(PRIORITIES)
        for ticket in tickets:
            served[ticket.terms.priority] += self.remove(ticket)
        for priority, count in enumerate(served):
            if self.waiting[priority]:
                # A whole batch may go on one request's credit, and is then paid off. No more is
                # held against a priority, as it may have been served because nobody else waited.
                owed = self._owed[priority] + SHARE * sum(served) - count
                owed = max(owed, -count) if count else owed
                # Credit that could not be used must not pile up, or it would be spent in one burst.
                self._owed[priority] = min(owed, 1 + SHARE * sum(served))
        return sum(served)

    def upcoming(self, count: int, outlook: Outlook, group: Hashable = None) -> list[Ticket[T]]:
        """The requests of a group that should go next, in order."""
        classes = dict(sorted(self._groups.get(group, {}).items()))
        lines = {key: self._in_time(peers, count, outlook) for key, peers in classes.items()}
        chosen = list(islice(self._by_priority(lines), count))
        if len(chosen) == count:
            return chosen
        newest = (islice(reversed(peers.passed), count) for peers in classes.values())
        taken = set(chosen)
        spare = [ticket for ticket in chain(*newest) if ticket not in taken]
        # An estimate may be wrong, so something always goes.
        plausible = chosen + [ticket for ticket in spare if not outlook.is_hopeless(ticket)]
        return (plausible or spare)[:count]

    def ranks(self, firsts: Sequence[Ticket[T]], outlook: Outlook) -> list[tuple[bool, bool, int]]:
        """Of several groups, the oldest of those whose first request has the least rank goes."""
        oldest: dict[int, Ticket[T]] = {}
        for first in sorted(firsts, key=lambda each: each.since):
            if not outlook.is_late(first):
                oldest.setdefault(first.terms.priority, first)
        return [
            (
                outlook.is_late(each),
                not _is_due(each, self._owed, oldest.values()),
                each.terms.priority,
            )
            for each in firsts
        ]

    def least_urgent(self) -> Iterator[Ticket[T]]:
        """For each group, the newest request of its lowest priority."""
        for classes in self._groups.values():
            peers = classes[max(classes)]
            yield next(reversed(peers.in_time or peers.passed))

    def _in_time(self, peers: _Class[T], count: int, outlook: Outlook) -> deque[Ticket[T]]:
        # One that was passed over is back in its old place once the reason has gone.
        line = deque(islice(takewhile(lambda t: not outlook.is_late(t), peers.passed), count))
        late: list[Ticket[T]] = []
        for ticket in peers.in_time:
            if len(line) == count:
                break
            (late.append if outlook.is_late(ticket) else line.append)(ticket)
        for ticket in late:
            peers.passed[ticket] = peers.in_time.pop(ticket)
            self._on_pass_over(ticket)
        return line

    def _by_priority(self, lines: dict[int, deque[Ticket[T]]]) -> Iterator[Ticket[T]]:
        owed = self._owed[:]
        while len(ready := [priority for priority, line in lines.items() if line]) > 1:
            firsts = [lines[each][0] for each in ready]
            due = (first for first in firsts if _is_due(first, owed, firsts))
            priority = next(due, firsts[0]).terms.priority
            owed[priority] -= 1
            yield lines[priority].popleft()
        yield from chain(*lines.values())


def _is_due(ticket: Ticket[T], owed: Sequence[float], rivals: Iterable[Ticket[T]]) -> bool:
    priority = ticket.terms.priority
    higher = (rival for rival in rivals if rival.terms.priority < priority)
    return owed[priority] >= 1 and all(ticket.since <= rival.since for rival in higher)
