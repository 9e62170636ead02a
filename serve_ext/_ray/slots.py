"""Ray's semaphore, which holds a replica to its limit: how many it lets in, and in which order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from serve_ext import _clock
from serve_ext._core.cost import CostModel
from serve_ext._core.request import Terms
from serve_ext._core.stats import AdmissionReport
from serve_ext._core.tenants import Prices
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._hooks import wrap
from serve_ext._log import contained
from serve_ext._replica.served import Served, being_served

_ORDERING = "ordering a replica's requests"


class Slots:
    """The wrappers on one replica's semaphore."""

    def __init__(self, ray_replica: Any) -> None:
        semaphore, deployment = ray_replica._semaphore, ray_replica._deployment_id
        self._ray_replica = ray_replica
        self.on_free: Callable[[], None] | None = None
        self._semaphore, self._deployment = semaphore, deployment
        self._loop = asyncio.get_running_loop()
        self._price: Callable[[str], float] = Prices()
        self._rays_limit = semaphore._get_value_fn
        self._unwrap = wrap(semaphore, "_wake_up_next", self._fill)

    def held(self) -> int:
        return int(self._semaphore._value)

    def limit(self) -> int:
        return int(self._semaphore.get_max_value())

    def take(self, more: int) -> None:
        """Count so many more as held, or fewer. Probes and Ray's autoscaler see that too."""
        self._semaphore._value += more
        self._ray_replica._metrics_manager._num_ongoing_requests += more
        if more < 0:
            self._semaphore._wake_up_next()

    def limit_to(self, window: Callable[[], int] | None) -> None:
        self._semaphore._get_value_fn = window or self._rays_limit
        self.wake()

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._fill, self._semaphore._wake_up_next, None, (), {})

    def order_waiters(self) -> None:
        """Serve the semaphore's waiters by priority. Under HAProxy, requests wait here."""
        waiters, callee = self._semaphore._waiters, self._deployment
        if not (isinstance(waiters, _Waiters) or waiters):
            report = AdmissionReport(callee.app_name, callee.name, "replica", _clock.now)
            self._semaphore._waiters = _Waiters(report, lambda tenant: self._price(tenant))

    def charge_by(self, price: Callable[[str], float]) -> None:
        self._price = price

    def admitted(self, request: Served) -> None:
        if isinstance(waiters := self._semaphore._waiters, _Waiters) and not request.number:
            waiters.waiting.skip(request.terms)

    def displace_for(self, terms: Terms) -> bool:
        """The queue is full. Returns True if a waiter has been refused to make room for one."""
        if not isinstance(waiters := self._semaphore._waiters, _Waiters):
            return False
        last = waiters.waiting.to_displace(terms)
        if not (last and last.refuse and last.future.cancel()):
            waiters.report("refused", terms)
            return False
        last.refuse()
        waiters.waiting.refuse(last, lambda _: None)
        return True

    def ended(self, request: Served, was_cancelled: bool) -> None:
        if isinstance(waiters := self._semaphore._waiters, _Waiters) and request.number:
            request.cost.ran((now := _clock.now()) - request.started_at, not was_cancelled)
            waiters.waiting.ended(request, now, was_cancelled)

    def close(self) -> None:
        def restore() -> None:
            if isinstance(waiters := self._semaphore._waiters, _Waiters):
                self._semaphore._waiters = deque(waiters.requests)

        self.on_free = None
        self._unwrap()
        self._loop.call_soon_threadsafe(restore)

    def _fill(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        """Ray lets one waiting request in for each that ends, so its limit could never move."""
        semaphore, before = self._semaphore, -1
        while semaphore._waiters and before != semaphore._value < semaphore.get_max_value():
            before = semaphore._value
            wrapped(*args, **kwargs)
        if self.on_free:
            with contained("noting a free slot"):
                self.on_free()


class _Waiters:
    """Stands in for the semaphore's own, of which it wakes the first that it is shown.

    It sheds nothing, as Ray would answer an error raised here with status 500.
    """

    def __init__(self, report: AdmissionReport, price: Callable[[str], float]) -> None:
        self.waiting: WaitQueue[Served] = WaitQueue(asyncio.get_running_loop(), _clock.now, report)
        self.report, self.waiting.price = report, price
        self.requests: dict[asyncio.Future[bool], Served] = {}
        self._cost = CostModel()

    def __len__(self) -> int:
        return len(self.requests)

    def __iter__(self) -> Iterator[asyncio.Future[bool]]:
        best = None
        with contained(_ORDERING):
            while (best := self.waiting.next()) and best.future.done():
                self._settle(best)
        if best:
            yield best.future
        yield from self.requests

    def append(self, waiter: asyncio.Future[bool]) -> None:
        request = self.requests[waiter] = being_served() or Served()
        request.future, request.since, request.cost = waiter, _clock.now(), self._cost
        with contained(_ORDERING):
            self.waiting.add(request)

    def remove(self, waiter: asyncio.Future[bool]) -> None:
        """The request's own task calls this when it wakes."""
        request = self.requests.pop(waiter)
        with contained(_ORDERING):
            self._settle(request)

    def _settle(self, request: Served) -> None:
        if request.future.done() and not request.future.cancelled():
            self.waiting.serve([request], _clock.now())
        else:
            self.waiting.leave(request, has_given_up=True)
