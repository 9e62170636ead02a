"""Asks a router's class which replicas a request may go to, and passes over those to be avoided."""

import dataclasses
import logging
import random
import uuid
from collections.abc import Hashable
from functools import partial
from typing import Any

from serve_ext._ray.metadata import routed
from serve_ext._routing.ejection import Ejector
from serve_ext._routing.pool import ReplicaPool
from serve_ext._routing.queue import Unroutable
from serve_ext._routing.search import Offer

# A class that names only replicas to be avoided this often in a row has its way.
_INSISTING = 8


class Offers:
    """Gets the candidates for each request from one request router."""

    def __init__(self, router: Any, pool: ReplicaPool, ejector: Ejector, is_default: bool) -> None:
        self._router, self._pool, self._ejector = router, pool, ejector
        self._is_default = is_default

    async def next(self, pending: Any) -> Offer:
        if self._is_default:
            return self.by_default(pending)
        # All of them, so that an ejection does not move the traffic of sound replicas.
        try:
            ranks = await self._ask(pending, self._router._replicas_list)
        except Exception as error:
            logging.getLogger("ray.serve").exception(f"{type(self._router).__name__} failed.")
            raise Unroutable from error
        if avoided := self.avoided(pending.metadata):
            ranks = await self._avoiding(avoided, ranks, pending)
        return Offer(ranks, backs_off=pending.routing_context.should_backoff)

    def by_default(self, pending: Any) -> Offer:
        """The power of two choices, among the replicas that locality or the model id allow."""
        router, meta = self._router, pending.metadata
        has_model = meta.multiplexed_model_id
        narrow = router.apply_multiplex_routing if has_model else router.apply_locality_routing
        allowed, every = narrow(pending_request=pending) or (), router._replicas_list
        # One that is shut out looks full, which is enough while any other is allowed too.
        detector = self._ejector.detector
        matters = detector.ejected and (len(allowed) < len(every) or self._ejector.last_choices())
        if allowed and (matters or detector.suspects or routed(meta).avoids):
            avoided = self.avoided(meta)
            allowed = {*allowed} - avoided or self._pool.replicas.keys() - avoided or allowed
        if len(allowed) == 1:
            two = list(allowed)
        elif len(allowed) < len(every):
            two = random.sample(tuple(allowed), min(2, len(allowed)))
        else:
            two = [each.replica_id for each in random.sample(every, min(2, len(every)))]
        return Offer([two], allowed)

    async def from_its_own_queue(self, pending: Any, choose: "partial[Any]") -> Any:
        """Ask a class that hands out slots. We hold an ejected replica's, so that it looks full."""
        router, chosen = self._router, await choose()
        for _ in range(2 * chosen.max_ongoing_requests if self._ejector.detector.ejected else 0):
            if chosen.replica_id not in self._ejector.out():
                break
            router.on_request_completed(chosen.replica_id, pending.metadata.internal_request_id)
            meta = dataclasses.replace(pending.metadata, internal_request_id=uuid.uuid4().hex)
            key = (await choose.func(type(pending)(pending.args, pending.kwargs, meta))).replica_id
            is_out, loop = key in self._ejector.out(), self._pool.loop
            until = self._pool.replicas[key].health.out_until if is_out else loop.time()
            loop.call_at(until, router.on_request_completed, key, meta.internal_request_id)
            pending.reset_future()
            chosen = await choose()
        for replica in self._pool.look_up({chosen.replica_id} & self._ejector.out()):
            self._ejector.detector.pardon(replica.health)
        return chosen

    def avoided(self, meta: Any) -> set[Hashable]:
        ejector = self._ejector
        avoided, doubted = ejector.out() | routed(meta).avoids, ejector.last_choices()
        # Mere suspicion is no reason to move a model or a session.
        if ejector.is_on and not (meta.multiplexed_model_id or meta.session_id):
            doubted |= ejector.detector.lacking_peers()
        # Neither is a reason to wait.
        has_room_elsewhere = any(
            key not in doubted and key not in avoided for key in self._pool.free
        )
        return avoided | doubted if doubted and has_room_elsewhere else avoided

    async def _ask(self, pending: Any, candidates: list[Any]) -> list[list[Hashable]]:
        ranks = await self._router.choose_replicas(
            candidate_replicas=candidates, pending_request=pending
        )
        return [[each.replica_id for each in rank] for rank in ranks if rank]

    async def _avoiding(
        self, avoided: set[Hashable], first: list[list[Hashable]], pending: Any
    ) -> list[list[Hashable]]:
        others = [each for each in self._router._replicas_list if each.replica_id not in avoided]
        ranks = first
        for _ in range(_INSISTING if first and others else 0):
            kept = [[key for key in rank if key not in avoided] for rank in ranks]
            if any(kept) or not (ranks or self._pool.free.keys() - avoided):
                return kept
            try:
                ranks = await self._ask(pending, others)
            except Exception:
                break  # It needs the replica that was left out.
        for replica in self._pool.look_up(first[0] if first else ()):
            self._ejector.detector.pardon(replica.health)
        return first
