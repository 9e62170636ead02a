"""Sends a request to another replica, for a deployment that has declared that it may run twice."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray.serve import context
from ray.serve.exceptions import RayServeException

from serve_ext import _clock
from serve_ext._core.stats import Family
from serve_ext._log import contained
from serve_ext._ray.outcomes import peeking
from serve_ext._routing.ejection import Ejector, Outcome
from serve_ext._routing.items import Item
from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.retry import RetryBudget
from serve_ext._routing.routed import Routed


def too_many_losses(runs: int) -> Exception:
    error: Exception = RayServeException(
        f"{runs} replicas were lost while they had this request, and "
        "retry.attempts allows no more. See their logs for the cause."
    )
    return error


class Retries:
    """Decides on the retries of one router's requests, and makes them on that router's loop."""

    def __init__(self, pool: ReplicaPool, ejector: Ejector, **tags: str) -> None:
        self.attempts = 1
        self._pool, self._ejector, self._budget = pool, ejector, RetryBudget()
        self._counts = Family("serve_ext_retries", "cause", **tags)

    def apply_to(self, request: Routed) -> bool:
        """Not to the calls of a request that is itself a retry, or they would multiply.

        Nor to a list, whose items are retried one by one.
        """
        is_new = not request.terms.is_repeat or request.runs > 0
        return self.attempts > 1 and is_new and not request.item_list

    def may_repeat(self, item: Item) -> bool:
        return item.runs < self.attempts and (not item.terms.is_repeat or item.runs > 1)

    def note_request(self) -> None:
        if self.attempts > 1:
            self._budget.deposit(_clock.now())

    async def until_served(
        self, request: Routed, pending: Any, attempt: Callable[[], Awaitable[Any]]
    ) -> Any:
        """The caller gets a result only once it has begun well, so it sees no other attempt."""
        self.note_request()
        while True:
            result = await attempt()
            if not (replica := request.replica) or request.runs >= self.attempts:
                return result
            try:
                with _as_assigned(pending.metadata.internal_request_id):
                    outcome = await peeking.first(result, pending.metadata, replica.link.actor_id)
            except BaseException:
                result.cancel()
                raise
            is_retried = False
            with contained("deciding on a retry"):
                is_retried = self.allow(request, replica, outcome)
            if not is_retried:
                return result
            result.cancel()
            pending.reset_future()

    def was_not_acknowledged(self, request: Routed, replica: Replica) -> None:
        """Ray sends such a request again, though it may be what has killed the replica."""
        if request.runs >= self.attempts:
            raise too_many_losses(request.runs)
        self._leave(request, replica, "lost")

    def allow(self, request: Routed, replica: Replica, outcome: Outcome) -> bool:
        """Whether to try again after this outcome. If so, the retry is counted.

        A loss needs no budget. It costs one replica's requests, once.
        """
        if outcome.kind == "failed":
            if request.watched:
                self._ejector.hear(request.watched, outcome)
            self._ejector.catch_up()
            if not (self._ejector.detector.is_failing(replica.health) and self._budget.withdraw()):
                return False
        elif outcome.kind != "lost":
            return False
        self._leave(request, replica, outcome.kind)
        return True

    def _leave(self, request: Routed, replica: Replica, cause: str) -> None:
        if cause == "lost":
            self._pool.lost(replica)
        self._counts[cause,].add()
        request.avoids, request.replica = request.avoids | {replica.key}, None
        request.terms = request.terms._replace(is_repeat=True)


@contextmanager
def _as_assigned(parent: str) -> Iterator[None]:
    """Ray cancels a request's unassigned calls in cases where it lets the assigned ones run."""
    task, unassigned = asyncio.current_task(), context._get_requests_pending_assignment(parent)
    names = [name for name, each in list(unassigned.items()) if each is task]
    for name in names:
        context._remove_request_pending_assignment(parent, name)
    try:
        yield
    finally:
        for name in names:
            context._add_request_pending_assignment(parent, name, task)
