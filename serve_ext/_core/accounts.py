"""How much service each tenant has had from one queue, at one priority.

This is the Virtual Token Counter (Sheng and others, 2024). A tenant's counter rises by the cost of
each request that is served, over its weight, and the tenant with the least goes next. One that
begins to wait is lifted to the least of those that wait, so idle time earns no credit.

A new name would thus always go first. So the first request of each is charged to one account that
all newcomers share, and a client that invents names gets no more than that account's share.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import count

# All the newcomers together count as this many tenants.
NEWCOMERS_WEIGHT = 4.0
# So many tenants are remembered that have come once, and as many that have come again.
MOST_REMEMBERED = 4096
# One who begins to wait goes just before those who are level with it.
_AHEAD = 1e-9


class Account:
    """One tenant's standing in a queue."""

    def __init__(self, tenant: str, newcomers: "Account | None") -> None:
        self.tenant, self.weight, self.counter = tenant, 1.0, -math.inf
        # The price of the latest request that it has paid for.
        self.paid_s = 0.0
        # How many of its requests wait.
        self.waiting = 0
        # The account that pays for its next request. It is its own once it has been served.
        self.payer = newcomers or self


class Accounts:
    """The accounts of one queue's tenants at one priority."""

    def __init__(self, price: Callable[[str], float]) -> None:
        self.price = price
        # It rises whenever counters have been lowered, which no heap of them notices by itself.
        self.revaluations = 0
        self._charges = 0
        self.newcomers = Account("", None)
        self.newcomers.weight = NEWCOMERS_WEIGHT
        # The weights of the payers that have requests waiting.
        self.waiting_weight = 0.0
        self._waiting: dict[str, Account] = {}
        # A segmented LRU, so that names that come once do not push out those that come again.
        self._once: OrderedDict[str, Account] = OrderedDict()
        self._again: OrderedDict[str, Account] = OrderedDict()
        # The payers that wait, by a counter that is never above their true one.
        self._heap: list[tuple[float, int, Account]] = []
        self._in_heap: set[Account] = set()
        self._numbers, self._latest = count(), 0.0

    def find(self, tenant: str) -> Account | None:
        return self._waiting.get(tenant) or self._again.get(tenant) or self._once.get(tenant)

    def open(self, tenant: str, weight: float) -> Account:
        """The account for a request that has come. `weight` is 0 for a tenant that has none set."""
        if account := self.find(tenant):
            self._once.pop(tenant, None)
            kept = self._again
        else:
            account, kept = Account(tenant, self.newcomers), self._once
        kept[tenant] = account
        kept.move_to_end(tenant)
        if len(kept) > MOST_REMEMBERED:
            kept.popitem(last=False)
        if not account.waiting:
            account.weight = weight or 1.0
            if weight or not tenant:
                account.payer = account
        return account

    def payer_for(self, tenant: str, weight: float) -> Account:
        """Who would pay for a request that came now. No account is opened for it."""
        if account := self.find(tenant):
            return account.payer
        if tenant and not weight:
            return self.newcomers
        account = Account(tenant, None)
        account.weight = weight or 1.0
        return account

    def finish_of(self, payer: Account, price_s: float, more: int = 0) -> float:
        """What its counter will be once its waiting requests, and so many more, are served."""
        counter = payer.counter if payer.waiting else max(payer.counter, self._least())
        return counter + (payer.waiting + more) * price_s / payer.weight

    def join(self, account: Account) -> None:
        """One more of its requests waits."""
        self._waiting[account.tenant], payer = account, account.payer
        if not payer.waiting:
            self._revalue([payer])
            self._begin_to_wait(payer, self._least() - _AHEAD)
        payer.waiting += 1
        account.waiting += account is not payer

    def leave(self, account: Account) -> None:
        payer = account.payer
        payer.waiting -= 1
        account.waiting -= account is not payer
        if not payer.waiting:
            self.waiting_weight -= payer.weight
        if not account.waiting:
            del self._waiting[account.tenant]

    def charge(self, account: Account) -> None:
        """One of its requests has been served, and has left."""
        payer, cost_s = account.payer, self.price(account.tenant)
        payer.paid_s = account.paid_s = cost_s
        self._latest = start = payer.counter
        payer.counter += cost_s / payer.weight
        if account is not payer:
            account.payer, account.counter = account, start + cost_s / account.weight
            if account.waiting:
                payer.waiting -= account.waiting
                self.waiting_weight -= payer.weight * (not payer.waiting)
                self._begin_to_wait(account, account.counter)
        # So rarely that it adds only a constant to the time of each request.
        self._charges += 1
        if self._charges >= len(self._heap):
            self._charges = 0
            self._revalue(self._in_heap)

    def _revalue(self, payers: Iterable[Account]) -> None:
        """A price may have been far too high, as after a model's slow first batch.

        Whoever paid it would wait until the others had used as much. So its lead is scaled to
        today's price.
        """
        before = self.revaluations
        for each in payers:
            price_s = self.price(each.tenant)
            if each.counter > self._latest and 2 * price_s < each.paid_s:
                each.counter = self._latest + (each.counter - self._latest) * price_s / each.paid_s
                each.paid_s, self.revaluations = price_s, before + 1
        if self.revaluations != before:
            self._heap = sorted((each.counter, number, each) for _, number, each in self._heap)

    def _begin_to_wait(self, payer: Account, at_least: float) -> None:
        payer.counter = max(payer.counter, at_least)
        self.waiting_weight += payer.weight
        if payer not in self._in_heap:
            self._in_heap.add(payer)
            heapq.heappush(self._heap, (payer.counter, next(self._numbers), payer))

    def _least(self) -> float:
        """The least counter of those that wait, or else that of the last to be served."""
        while self._heap:
            counter, number, payer = self._heap[0]
            if not payer.waiting:
                self._in_heap.remove(heapq.heappop(self._heap)[2])
            elif counter < payer.counter:
                heapq.heapreplace(self._heap, (payer.counter, number, payer))
            else:
                return counter
        return self._latest
