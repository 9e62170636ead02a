"""A request's steps in a replica, on Ray's own event loop. `handlers.py` has those on the user's.

These wrappers also run in the replicas of stock apps, where `here` has no features and no parts.
"""

import asyncio
import time
from typing import Any

from serve_ext import _clock
from serve_ext._core import protocol
from serve_ext._hooks import argument, with_argument
from serve_ext._log import contained
from serve_ext._ray import (
    batching,
    controller,
    direct_ingress,
    features,
    multiplexing,
    results,
    steps,
)
from serve_ext._ray.bundles import receiving
from serve_ext._ray.lists import serving
from serve_ext._ray.metadata import has_request, served
from serve_ext._ray.outcomes.kinds import brief
from serve_ext._ray.stand_ins import logs
from serve_ext._ray.this_replica import here
from serve_ext._replica.payloads import bytes_of
from serve_ext._replica.served import Served

# On the metadata of a request that has taken Ray's own path.
_PASSED = "_serve_ext_passed"
# Stands for any request that has no record, where no part of the replica needs one.
_FROM_STOCK = Served()

# 1. The replica accepts the request or refuses it, and tells the router its load.


def can_accept(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    has_a_slot = wrapped(*args, **kwargs)
    if not here.profile.features:
        return has_a_slot
    with contained("admitting a request"):
        meta = argument(args, kwargs, 0, "request_metadata")
        if meta.is_direct_ingress:
            return _accepts_from_haproxy(ray_replica, meta, has_a_slot)
        window, waitlist = here.window, here.waitlist
        if not (has_request(meta) or window or (waitlist and waitlist.is_in_use())):
            here.replying_to = _FROM_STOCK
            return has_a_slot
        request = served(meta)
        here.replying_to = request
        # What our router says counts even if the request is refused. Any other sends it again.
        if here.gauge and request.offered:
            here.gauge.hear(request)
        if request.listed and here.slots:
            has_a_slot &= here.slots.held() + request.slots <= here.slots.limit()
        # Only a router of ours waits before it tries again.
        if has_a_slot and meta.multiplexed_model_id and request.router != protocol.STOCK:
            has_a_slot = _has_room_for(meta.multiplexed_model_id)
        return (
            has_a_slot
            and (
                not window or window.has_room_for(meta.multiplexed_model_id, can_go_elsewhere=True)
            )
            and (not waitlist or waitlist.admits(request.router, request.slots))
        )
    return has_a_slot


def _accepts_from_haproxy(ray_replica: Any, meta: Any, has_room_to_wait: bool) -> bool:
    if not (has_room_to_wait or direct_ingress.make_room(ray_replica, meta)):
        if here.gauge:
            here.gauge.hear(served(meta))
        if here.ejector:
            here.ejector.overloaded()
        return False
    if window := here.window:
        window.has_room_for(meta.multiplexed_model_id, can_go_elsewhere=False)
    return not here.waitlist or here.waitlist.admits(protocol.STOCK)


def _has_room_for(model: str) -> bool:
    return not (here.models and here.slots) or here.models.has_room_for(model, here.slots.limit())


def count(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    ongoing = wrapped(*args, **kwargs)
    request, here.replying_to = here.replying_to, None
    if request is _FROM_STOCK:
        return ongoing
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
    meta, gauge = argument(args, kwargs, 0, "request_metadata"), here.gauge
    is_timed = False
    with contained("looking at a request"):
        if batching.holders:
            results.keeper.set(results.keeper_for(ray_replica, meta))
        needs_no_steps = steps.needs_none(ray_replica, meta)
        is_timed = bool(gauge and gauge.traffic.draws(needs_no_steps))
        if needs_no_steps and not is_timed:
            # `record` counts it when it ends.
            vars(meta)[_PASSED] = True
            return slot
    return steps.taken(ray_replica, meta, slot, is_timed)


def handle_plainly(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def hear_by_grpc() -> Any:
        return receiving.hear(*args[1:])

    if here.profile.features:
        if (meta := argument(args, kwargs, 0, "request_metadata")).call_method == protocol.TOKEN:
            return hear_by_grpc()
        # Java calls this way, and could not open a result that we had sealed.
        results.leave_unsealed(meta)
    return wrapped(*args, **kwargs)


# 4. Ray records how it ended.


def record(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (on := here.profile.features):
        return wrapped(*args, **kwargs)
    if features.LOG_LINES in on:
        logs.gather_while(_always)
    with contained("counting how a request has ended"):
        error, status, latency_ms, meta = args if len(args) == 4 else _named(args, kwargs)
        if (gauge := here.gauge) and _PASSED in vars(meta):
            gauge.passed(latency_ms / 1000, is_news=meta.is_direct_ingress or not _is_ours(meta))
        if here.ejector and meta.is_direct_ingress:
            direct_ingress.judge(here.ejector, meta, error, status, latency_ms / 1000)
        is_usual = error is None and status in (None, "200", "OK")
        is_a_stream = meta.is_streaming and not meta.is_http_request
        if not is_usual or here.window or is_a_stream:
            # To leave a stream that has begun is no sign of a fault.
            error = _count_failures(served(meta), error, status, is_a_stream or status == "200")
            args, kwargs = with_argument(args, kwargs, 0, "user_exception", error)
    return wrapped(*args, **kwargs)


def _always() -> bool:
    return True


def _named(args: Any, kwargs: Any) -> list[Any]:
    names = "user_exception", "status_code", "latency_ms", "request_metadata"
    return [argument(args, kwargs, index, name) for index, name in enumerate(names)]


def _is_ours(meta: Any) -> bool:
    """Whether a router of ours has sent it, which has then told of it."""
    return has_request(meta) and bool(served(meta).offered)


def _count_failures(request: Served, error: Any, status: str | None, may_have_begun: bool) -> Any:
    """Returns the error for Serve's log and its counter. A list has that of one of its items."""
    failed = 1
    if (listed := request.listed) and listed.error and error is None:
        error, failed = listed.error, listed.failed
    has_failed = isinstance(error, Exception) or str(status).startswith("5")
    if (window := here.window) and (has_failed or error is None) and not listed:
        window.ended(request, has_failed)
    if (gauge := here.gauge) and (has_failed or (status == "408" and error is None)):
        gauge.traffic.failed += failed
        gauge.traffic.latest_error = brief(error) if error else f"HTTP {status}"
    elif gauge and isinstance(error, asyncio.CancelledError) and not may_have_begun:
        # One that has run out of time is counted as a failure.
        gauge.traffic.abandoned += _clock.now() < request.terms.deadline
    return error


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
            here.follows_each_request |= gauge.is_reported
        direct_ingress.configure_ejection()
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
    if ejector := here.ejector:
        here.ejector = None
        await ejector.close()
    draining = asyncio.ensure_future(here.window.drain()) if here.window else None
    try:
        return await wrapped(*args, **kwargs)
    finally:
        if draining:
            draining.cancel()
