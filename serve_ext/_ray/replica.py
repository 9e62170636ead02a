"""A request's steps in a replica, on Ray's own event loop. `handlers.py` has those on the user's.

These wrappers also run in the replicas of stock apps, where `here` has no features and no parts.
"""

import asyncio
import copy
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from serve_ext import _clock
from serve_ext._core import protocol
from serve_ext._core.request import NO_TERMS, OUT_OF_TIME, enter
from serve_ext._core.timeline import CODE, REPLICA
from serve_ext._hooks import argument, with_argument
from serve_ext._log import contained
from serve_ext._ray import batching, controller, direct_ingress, features, handlers, multiplexing
from serve_ext._ray.bundles import receiving
from serve_ext._ray.direct_ingress import refusing
from serve_ext._ray.lists import serving
from serve_ext._ray.metadata import served
from serve_ext._ray.outcomes.kinds import brief
from serve_ext._ray.stand_ins import logs
from serve_ext._ray.this_replica import here
from serve_ext._replica.payloads import bytes_of
from serve_ext._replica.served import Served

# 1. The replica accepts the request or refuses it, and tells the router its load.


def can_accept(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    has_a_slot = wrapped(*args, **kwargs)
    if not here.profile.features:
        return has_a_slot
    with contained("admitting a request"):
        meta = argument(args, kwargs, 0, "request_metadata")
        request, window, waitlist = served(meta), here.window, here.waitlist
        here.replying_to = None if meta.is_direct_ingress else request
        # What our router says counts even if the request is refused. Any other sends it again.
        if here.gauge and (request.offered or meta.is_direct_ingress):
            here.gauge.hear(request)
        if meta.is_direct_ingress and not has_a_slot:
            has_a_slot = direct_ingress.make_room(ray_replica, meta)
        if request.listed and here.slots:
            has_a_slot &= here.slots.held() + request.slots <= here.slots.limit()
        # Only a router of ours waits before it tries again.
        if has_a_slot and meta.multiplexed_model_id and request.router != protocol.STOCK:
            has_a_slot = _has_room_for(meta.multiplexed_model_id)
        return (
            has_a_slot
            and (
                not window
                or window.has_room_for(meta.multiplexed_model_id, not meta.is_direct_ingress)
            )
            and (not waitlist or waitlist.admits(request.router, request.slots))
        )
    return has_a_slot


def _has_room_for(model: str) -> bool:
    return not (here.models and here.slots) or here.models.has_room_for(model, here.slots.limit())


def count(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    ongoing = wrapped(*args, **kwargs)
    request, here.replying_to = here.replying_to, None
    with contained("reporting a replica's load"):
        if here.waitlist and not request:
            here.waitlist.probed()
        if (window := here.window) and request and request.router != protocol.STOCK:
            return window.report(ongoing).pack()
        # A replica that is draining waits for this same count to reach 0.
        if window and not ray_replica._shutting_down:
            return ongoing + max(0, here.profile.config.max_ongoing_requests - window.size())
    return ongoing


# 2. Ray unpacks its arguments.


def unpack(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    unpacked = wrapped(*args, **kwargs)
    if here.window or receiving.bundles:
        with contained("looking at a request's arguments"):
            meta, (given, named, *rest) = argument(args, kwargs, 0, "request_metadata"), unpacked
            if not meta.is_http_request and here.window:
                size = sum(map(bytes_of, (*given, *named.values())))
                here.window.weigh(size / served(meta).slots)
            if meta.is_http_request and (bundled := served(meta).bundle):
                return (given[0], receiving.receive_for(bundled, given[1])), named, *rest
    return unpacked


# 3. It is served.


def start_request(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    slot = wrapped(*args, **kwargs)
    if here.ray_replica is None:
        # The plugin has been activated in a replica that was running already.
        _configure(ray_replica, ray_replica._deployment_config)
    if not here.profile.features:
        return slot
    return _serve(ray_replica, argument(args, kwargs, 0, "request_metadata"), slot)


@asynccontextmanager
async def _serve(ray_replica: Any, meta: Any, slot: Any) -> AsyncIterator[None]:
    """The steps in a replica, in order."""
    request, was_cancelled, window, gauge = served(meta), False, None, None
    traffic, timed, began_at = here.gauge and here.gauge.traffic, None, None
    with contained("beginning a request"):
        # Its terms come into force, for the queues ahead and for the calls that it makes.
        _apply_terms(ray_replica, meta, request)
        enter(request)
        request.keep = handlers.keeper(ray_replica, meta, request) if batching.holders else None
        if timed := traffic and traffic.begin(request, now := _clock.now()):
            timed.timeline.move(CODE, REPLICA, now)
    # The models that it is given are in use until it ends.
    models, model = here.models, meta.multiplexed_model_id
    models = models if models and (model or models.is_multiplexed()) else None
    try:
        if models:
            if model and meta.is_direct_ingress and here.slots:
                await models.until_room_for(model, here.slots.limit)
            models.enter(request, model)
        # It takes a slot. Only under HAProxy does it have to wait for one.
        async with slot:
            with contained("counting a request"):
                now = _clock.now()
                request.since = request.since or now
                if timed:
                    timed.timeline.move(REPLICA, CODE, now)
                # It counts as load, and against the window.
                if gauge := here.gauge:
                    gauge.hear(request)
                    gauge.meter.begin(now)
                if models:
                    models.admitted(request)
                if request.terms.tenant or here.tenants:
                    began_at = now
                    request.waited_s = now - request.since + (request.sent or (0,))[0]
                    if here.slots and meta.is_direct_ingress:
                        here.slots.admitted(request)
                if window := here.window:
                    window.enter(request, meta.multiplexed_model_id)
            try:
                # Its handler runs (`handlers.py`), and may call a batched function (`batching.py`).
                if request.listed:
                    with serving.holding_slots(request.listed):
                        yield
                else:
                    yield
            except asyncio.CancelledError:
                was_cancelled = True
                raise
            finally:
                with contained("ending a request"):
                    if gauge:
                        gauge.meter.end(_clock.now())
                    if window:
                        window.leave(request, meta.multiplexed_model_id)
                    if began_at and not request.listed:
                        work_s = request.work_s or _clock.now() - began_at
                        here.tenant_meter().served(request.terms, work_s, request.waited_s)
                    if here.slots:
                        here.slots.ended(request, was_cancelled)
    finally:
        if models:
            with contained("letting go of a request's models"):
                models.leave(request)
        if traffic:
            with contained("timing a request"):
                traffic.ended += request.items
                if was_cancelled and _clock.now() >= request.terms.deadline:
                    traffic.failed, traffic.latest_error = traffic.failed + 1, OUT_OF_TIME
                if timed:
                    traffic.end(timed, _clock.now())
        request.terms = NO_TERMS


def _apply_terms(ray_replica: Any, meta: Any, request: Served) -> None:
    if "admission" not in here.profile.features:
        request.terms = NO_TERMS
        return
    stated, admission = request.terms, here.profile.settings.admission
    if meta.is_direct_ingress:
        if here.slots:
            here.slots.order_waiters()
        stated, request.refuse = direct_ingress.stated_terms(ray_replica, meta), refusing.get()
    if stated is NO_TERMS and not (admission.timeout_s or admission.shed):
        return
    terms = stated.under(admission, meta.is_direct_ingress, _clock.now())
    if terms != NO_TERMS:
        # A router of ours has applied the deployment's timeout already, and enforces it.
        request.terms = (
            terms if terms.deadline < stated.deadline else terms._replace(cutoff=math.inf)
        )


def handle_plainly(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def hear_by_grpc() -> Any:
        return receiving.hear(*args[1:])

    if here.profile.features:
        if (meta := argument(args, kwargs, 0, "request_metadata")).call_method == protocol.TOKEN:
            return hear_by_grpc()
        # Java calls this way, and could not open a result that we had sealed.
        served(meta).keep = copy.deepcopy
    return wrapped(*args, **kwargs)


# 4. Ray records how it ended.


def record(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if features.LOG_LINES in here.profile.features:
        logs.gather_while(lambda: True)
    if here.profile.features:
        with contained("counting a request's failure"):
            error = argument(args, kwargs, 0, "user_exception")
            status = argument(args, kwargs, 1, "status_code")
            request, failed = served(argument(args, kwargs, 3, "request_metadata")), 1
            if (listed := request.listed) and listed.error and error is None:
                # Serve's log and its error counter then show the list as failed.
                error, failed = listed.error, listed.failed
                args, kwargs = with_argument(args, kwargs, 0, "user_exception", error)
            has_failed = isinstance(error, Exception) or str(status).startswith("5")
            if (window := here.window) and (has_failed or error is None) and not listed:
                window.ended(request, has_failed)
            if (gauge := here.gauge) and (has_failed or (status == "408" and error is None)):
                gauge.traffic.failed += failed
                gauge.traffic.latest_error = brief(error) if error else f"HTTP {status}"
    return wrapped(*args, **kwargs)


# Messages from our routers.


async def hear(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `reserve_slot`. Whatever is not for us, Ray answers with an error."""
    if args[1:] == (protocol.TOKEN,):
        verb, router, *details = args[0]
        if verb in (protocol.OFFER_LISTS, protocol.DROP):
            return serving.hear(verb, router, *details)
        if verb == protocol.PRICES:
            return here.tenants and here.tenants.prices()
        if verb == protocol.MODELS:
            return await here.models.answer(*details) if here.models else None
        if verb != protocol.ASK:
            return receiving.hear(verb, router, *details)
        if here.waitlist:
            return tuple(await here.waitlist.ask(router, *details))
    return await wrapped(*args, **kwargs)


# The replica's life.


async def initialize(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    _configure(ray_replica, ray_replica._deployment_config)
    with batching.while_settings_change(is_first=True):
        result = await wrapped(*args, **kwargs)
    _configured()
    await multiplexing.preload(ray_replica)
    return result


async def reconfigure(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    _configure(ray_replica, argument(args, kwargs, 0, "deployment_config"))
    with batching.while_settings_change():
        result = await wrapped(*args, **kwargs)
    _configured()
    return result


def _configure(ray_replica: Any, config: Any) -> None:
    with contained("reading a replica's options"):
        here.configure(ray_replica, config, batching.work)


def _configured() -> None:
    with contained("applying a replica's options"):
        if gauge := here.gauge:
            gauge.is_reported = bool(controller.target_of(here.name, here.profile.config))
            if gauge.is_reported:
                here.ray_replica._metrics_manager.start_metrics_pusher()
        if here.slots:
            # The limit may have risen.
            here.slots.wake()


def limit_threads(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Ray gives `def` handlers as many threads as the limit. Nobody has asked for more of those."""
    with contained("keeping a replica's threads as on stock"):
        if stock_limit := here.limit_before_sizing():
            args, kwargs = with_argument(args, kwargs, 0, "limit", stock_limit)
    return wrapped(*args, **kwargs)


async def report_load(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Beside the user's own `record_autoscaling_stats`, and off its event loop."""
    with contained("reporting a replica's load"):
        if here.gauge and (fields := here.gauge.report()):
            manager._metrics_store.add_metrics_point(fields, time.time())
    return await wrapped(*args, **kwargs)


async def shut_down(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with contained("ending a replica's trials"):
        here.end_trials()
    draining = asyncio.ensure_future(here.window.drain()) if here.window else None
    try:
        return await wrapped(*args, **kwargs)
    finally:
        if draining:
            draining.cancel()
