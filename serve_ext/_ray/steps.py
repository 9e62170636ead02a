"""The steps of one request in a replica, from its arrival until it gives up its slot.

A request that needs none of them takes Ray's own path, and is only counted.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from serve_ext import _clock
from serve_ext._core.request import NO_TERMS, OUT_OF_TIME, current, enter
from serve_ext._core.timeline import CODE, REPLICA
from serve_ext._log import contained
from serve_ext._ray import direct_ingress
from serve_ext._ray.lists import serving
from serve_ext._ray.metadata import has_passed, has_request, served
from serve_ext._ray.this_replica import here
from serve_ext._replica.served import Served


def needs_none(ray_replica: Any, meta: Any) -> bool:
    """Whether the request has no terms, meets no queue, and uses no part of the replica's."""
    if here.follows_each_request or here.tenants:
        return False
    if (models := here.models) and (meta.multiplexed_model_id or models.is_multiplexed()):
        return False
    if meta.is_direct_ingress:
        is_ejected = here.ejector and here.ejector.health.state != "in"
        if is_ejected or ray_replica._semaphore.locked():
            return False
        terms = NO_TERMS if meta.is_http_request else direct_ingress.stated_terms(ray_replica, meta)
        if current.get() or terms != NO_TERMS:
            return False
    elif has_request(meta) and _brings_anything(served(meta)):
        return False
    return True


def _brings_anything(request: Served) -> bool:
    return bool(request.terms is not NO_TERMS or request.bundle or request.listed)


@asynccontextmanager
async def taken(ray_replica: Any, meta: Any, slot: Any, is_timed: bool) -> AsyncIterator[None]:
    """The steps, in order. `slot` is Ray's own, which holds the request to the limit."""
    steps = _Steps(served(meta), meta)
    with contained("beginning a request"):
        steps.arrive(ray_replica, is_timed)
    try:
        await steps.wait_outside()
        # Only under HAProxy does it have to wait for its slot.
        async with slot:
            with contained("counting a request"):
                steps.take_the_slot()
            listed = steps.request.listed
            try:
                # Its handler runs (`handlers.py`), and may call a batched function (`batching.py`).
                with serving.holding_slots(listed) if listed else nullcontext():
                    yield
            except asyncio.CancelledError:
                steps.was_cancelled = True
                raise
            finally:
                with contained("ending a request"):
                    steps.give_up_the_slot()
    finally:
        with contained("timing a request"):
            steps.leave()
        steps.request.terms = NO_TERMS


class _Steps:
    """One request, and the parts of the replica that it has met. Those may be switched off."""

    def __init__(self, request: Served, meta: Any) -> None:
        self.request, self._meta, self.was_cancelled = request, meta, False
        self._model: str = meta.multiplexed_model_id
        self._gauge, self._window, models = here.gauge, here.window, here.models
        self._models = models if models and (self._model or models.is_multiplexed()) else None
        self._timed: Any = None

    def arrive(self, ray_replica: Any, is_timed: bool) -> None:
        """Its terms come into force, for the queues ahead and for the calls that it makes."""
        request, meta = self.request, self._meta
        _apply_terms(ray_replica, meta, request)
        enter(request)
        if self._gauge and is_timed:
            if has_passed(meta) and not request.sent:
                request.sent = 0.0, _clock.now()
            self._timed = self._gauge.traffic.begin(request, now := _clock.now())
            self._timed.timeline.move(CODE, REPLICA, now)
        if self._gauge and meta.is_direct_ingress:
            # It counts as load while it waits, and also if it gives up.
            self._gauge.hear(request)

    async def wait_outside(self) -> None:
        """One from HAProxy cannot be sent elsewhere, so it waits here for what would refuse it."""
        if self._meta.is_direct_ingress:
            if here.ejector and here.ejector.health.state != "in":
                self.request.watched = await here.ejector.admit()
            if self._models and self._model and here.slots:
                await self._models.until_room_for(self._model, here.slots.limit)
        if self._models:
            # The models that it is given are in use until it ends.
            self._models.enter(self.request, self._model)

    def take_the_slot(self) -> None:
        """It counts as load, and against the window."""
        request, now = self.request, _clock.now()
        request.working_since, request.since = now, request.since or now
        request.waited_s = now - request.since + (request.sent or (0,))[0]
        if self._timed:
            self._timed.timeline.move(REPLICA, CODE, now)
        if self._gauge:
            self._gauge.hear(request)
            self._gauge.meter.begin(now)
        if self._models:
            self._models.admitted(request)
        if request.terms.tenant and here.slots and self._meta.is_direct_ingress:
            here.slots.admitted(request)
        if self._window:
            self._window.enter(request, self._model)

    def give_up_the_slot(self) -> None:
        request, now = self.request, _clock.now()
        if self._gauge:
            self._gauge.meter.end(now)
        if self._window:
            self._window.leave(request, self._model)
        if (request.terms.tenant or here.tenants) and not request.listed:
            here.tenant_meter().served(request.terms, request.cost_s(now), request.waited_s)
        if here.slots:
            here.slots.ended(request, self.was_cancelled)

    def leave(self) -> None:
        if self._models:
            self._models.leave(self.request)
        if self._gauge:
            traffic, now = self._gauge.traffic, _clock.now()
            traffic.ended += self.request.items
            if self.was_cancelled and now >= self.request.terms.deadline:
                traffic.failed, traffic.latest_error = traffic.failed + 1, OUT_OF_TIME
            if self._timed:
                traffic.end(self._timed, now)


def _apply_terms(ray_replica: Any, meta: Any, request: Served) -> None:
    if "admission" not in here.profile.features:
        request.terms = NO_TERMS
        return
    stated, admission = request.terms, here.profile.settings.admission
    if meta.is_direct_ingress:
        if here.slots:
            here.slots.order_waiters()
        stated = direct_ingress.stated_terms(ray_replica, meta)
        request.refuse = direct_ingress.refusing.get()
    if stated is NO_TERMS and not (admission.timeout_s or admission.shed):
        return
    terms = stated.under(admission, meta.is_direct_ingress, _clock.now())
    if terms != NO_TERMS:
        # A router of ours has applied the deployment's timeout already, and enforces it.
        request.terms = (
            terms if terms.deadline < stated.deadline else terms._replace(cutoff=math.inf)
        )
