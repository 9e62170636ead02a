"""A line in which tenants take turns, by how much service each has had (see `accounts.py`)."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count
from typing import Any

from serve_ext._core.accounts import Account, Accounts
from serve_ext._core.request import Flow
from serve_ext._core.waiter import Line, W, position


class FairLine(Line[W]):
    """The requests of one group and priority. As a mapping, it has them in order of arrival."""

    def __init__(self, accounts: Accounts) -> None:
        super().__init__()
        self._accounts, self._price = accounts, accounts.price
        self._revaluations = accounts.revaluations
        # Each tenant's single requests, and those of each of its maps.
        self._own: dict[Account, dict[Flow | None, OrderedDict[W, None]]] = {}
        # The tenants that have never been served, in order of arrival. All others are in the heap,
        # under a counter that is never above their true one.
        self._new: OrderedDict[Account, None] = OrderedDict()
        self._heap: list[tuple[float, int, Account]] = []
        self._in_heap: set[Account] = set()
        self._numbers = count()

    def __setitem__(self, request: W, value: None) -> None:
        super().__setitem__(request, value)
        account = request.account
        assert account
        own = self._own.setdefault(account, {})
        if (line := own.get(request.flow)) is None:
            line = own[request.flow] = OrderedDict()
        line[request] = None
        self.file(account)

    def __delitem__(self, request: W) -> None:
        super().__delitem__(request)
        account = request.account
        assert account
        own = self._own[account]
        del own[request.flow][request]
        if not own[request.flow]:
            del own[request.flow]
        if not own:
            del self._own[account]
            self._new.pop(account, None)

    def put_first(self, request: W) -> None:
        super().put_first(request)
        assert request.account
        self._own[request.account][request.flow].move_to_end(request, last=False)

    def file(self, account: Account) -> None:
        """Put the tenant among the newcomers or the others, as it is now."""
        if account.payer is not account:
            self._new[account] = None
        elif account in self._own and account not in self._in_heap:
            self._new.pop(account, None)
            self._in_heap.add(account)
            heapq.heappush(self._heap, (account.counter, next(self._numbers), account))

    def in_order(self) -> Iterator[W]:
        """The order in which they would be served. Each takes logarithmic time, and none is."""
        self._tidy()
        heap, newcomers, numbers = self._heap, self._accounts.newcomers, count()
        # Each is a place in the heap that has yet to be looked at, a tenant's further requests, or
        # the further newcomers.
        ahead: list[tuple[float, int, Account | None, Any]] = []

        def expect(counter: float, account: Account | None, rest: Any) -> None:
            heapq.heappush(ahead, (counter, next(numbers), account, rest))

        if heap:
            expect(heap[0][0], None, 0)
        expect(newcomers.counter, newcomers, iter(self._new))
        while ahead:
            counter, _, account, rest = heapq.heappop(ahead)
            if account is None:
                for child in range(2 * rest + 1, min(2 * rest + 3, len(heap))):
                    expect(heap[child][0], None, child)
                if (found := heap[rest][2]) in self._own:
                    expect(found.counter, found, self._requests_of(found))
            elif account is newcomers:
                if first := next(rest, None):
                    expect(counter + self._price(first.tenant) / newcomers.weight, newcomers, rest)
                    yield next(requests := self._requests_of(first))
                    expect(counter + self._price(first.tenant) / first.weight, first, requests)
            elif request := next(rest, None):
                yield request
                expect(counter + self._price(account.tenant) / account.weight, account, rest)

    def least_urgent(self) -> W:
        """The newest request of the tenant that would be served for the longest."""
        last = [next(reversed(self._new))] if self._new else []
        account = max((*filter(self._own.__contains__, self._in_heap), *last), key=self._finish_of)
        newest = (next(reversed(line)) for line in self._own[account].values())
        return max(newest, key=lambda request: request.number)

    def _finish_of(self, account: Account) -> float:
        return self._accounts.finish_of(account.payer, self._price(account.tenant))

    def _requests_of(self, account: Account) -> Iterator[W]:
        lines = self._own[account].values()
        return iter(*lines) if len(lines) == 1 else iter(heapq.merge(*lines, key=position))

    def _tidy(self) -> None:
        if self._revaluations != self._accounts.revaluations:
            self._revaluations = self._accounts.revaluations
            self._heap = sorted((each.counter, number, each) for _, number, each in self._heap)
        while self._heap:
            counter, number, account = self._heap[0]
            if account not in self._own:
                self._in_heap.remove(heapq.heappop(self._heap)[2])
            elif counter < account.counter:
                heapq.heapreplace(self._heap, (account.counter, number, account))
            else:
                return
