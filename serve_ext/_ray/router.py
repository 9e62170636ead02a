"""A request's steps in a router, which is in the proxy or behind a handle.

Ray's `AsyncioRouter` calls the functions here. Its request router, which chooses the replica, is
wrapped in `request_router/`.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import WeakSet, ref

from serve_ext import _clock
from serve_ext._core.request import NO_TERMS, Request, current, enter, with_terms
from serve_ext._core.settings import KEY
from serve_ext._core.stats import STATS, Tally
from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._ray import features
from serve_ext._ray.metadata import has_passed, has_request, let_pass, routed
from serve_ext._ray.profile import Profile, settings_of
from serve_ext._ray.proxy import with_clients_tenant
from serve_ext._ray.request_router.hooks import FEATURES, NEED_HOOKS, RequestRouterHooks
from serve_ext._ray.request_router.rays_probes import RaysProbes
from serve_ext._ray.timeouts import TimedResult, within
from serve_ext._routing.routed import Routed

# On a router's metrics manager, which every wrapper can reach.
_ATTRIBUTE = "_serve_ext"
_routers: WeakSet["Router"] = WeakSet()


class Router:
    """Our side of one of Ray's routers. A stock app's has no features, and so does nothing."""

    def __init__(self, manager: Any) -> None:
        self.hooks: RequestRouterHooks | None = None
        # A new config, before Ray has stored it anywhere.
        self.incoming: Any = None
        self._probes: RaysProbes | None = None
        self._manager, self._profile = manager, Profile()
        self._is_settled = False
        # Ray's router, once it has a request router.
        self._owner: Callable[[], Any] = lambda: None
        self._is_bypassed = False
        callee = manager._deployment_id
        self._watch = STATS.watch(
            "waiting", self._describe, application=callee.app_name, deployment=callee.name
        )
        _routers.add(self)

    def _describe(self) -> dict[str, Any]:
        """Before a deployment's first replica runs, Ray has no request router for us to wrap."""
        now, tally = _clock.now(), STATS.tallies.get(self._manager._deployment_id) or Tally()
        waiting = list(self.hooks.queue.waiting) if self.hooks else []
        return {
            "queued": self._manager.num_queued_requests,
            "longest_s": max((now - each.since for each in waiting), default=None),
            "dropped": tally.dropped,
            "dropped_age_s": now - tally.dropped_at,
        }

    @staticmethod
    def of(manager: Any) -> "Router":
        router: Router | None = vars(manager).get(_ATTRIBUTE)
        return router or vars(manager).setdefault(_ATTRIBUTE, Router(manager))

    def profile(self) -> Profile:
        config = self.incoming or self._manager._deployment_config
        if not self._profile.is_current(config):
            self._is_settled = False
            self.bypass(False)
            with contained("reading a deployment's options"):
                self._profile.follow(self._manager._deployment_id.name, config)
        return self._profile

    def is_settled(self) -> bool:
        """Whether the request router is wrapped as the latest config asks."""
        is_current = self._profile.is_current(self.incoming or self._manager._deployment_config)
        return is_current and self._is_settled

    def settle(self, owner: Any, request_router: Any) -> None:
        profile, self._is_settled, self._owner = self.profile(), True, ref(owner)
        if self.hooks and self.hooks.features != profile.features & FEATURES:
            self.let_go()
        self._let_go_of_probes()
        if not self.hooks and profile.features & NEED_HOOKS:
            self.hooks = RequestRouterHooks(owner, request_router, profile.features & FEATURES)
        if self.hooks:
            self.hooks.configure(profile)
        has_our_queue, deadline = self.hooks and self.hooks.has_our_queue, profile.settings.deadline
        if (
            features.PROBE_DEADLINE in profile.features
            and deadline.model_fields_set
            and not has_our_queue
        ):
            self._probes = RaysProbes(request_router, deadline)

    def bypass(self, is_resting: bool) -> None:
        """Ray reads its request router eight times for a request, each time through our hook.

        While the router rests, the instance has an attribute of that name, which hides the hook.
        """
        if is_resting != self._is_bypassed and (owner := self._owner()):
            self._is_bypassed = is_resting
            if is_resting:
                vars(owner)["request_router"] = owner.request_router
            else:
                vars(owner).pop("request_router", None)

    def count_in(self, request: Routed, meta: Any) -> None:
        """Count the request as load, once however often it comes, and apply the options."""
        on, admission = self._profile.features, self._profile.settings.admission
        if "autoscaling" in on and not request.tally:
            # It counts as load, even if it is refused.
            request.tally = STATS.tallies[self._manager._deployment_id]
            request.tally.requests += 1
        if "admission" in on:
            is_from_outside = meta.is_http_request or meta.is_grpc_request
            if is_from_outside and admission.tenant_header:
                request.terms = with_clients_tenant(request.terms, meta, admission.tenant_header)
            request.terms = request.terms.under(admission, is_from_outside, _clock.now())

    def let_go(self) -> None:
        self.bypass(False)
        hooks, self.hooks = self.hooks, None
        if hooks:
            hooks.detach()
        self._let_go_of_probes()

    def _let_go_of_probes(self) -> None:
        probes, self._probes = self._probes, None
        if probes:
            probes.detach()


# 1. The router is offered the request.


def offer(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wraps Ray's check of `max_queued_requests`."""
    check = wrapped(*args, **kwargs)
    router = Router.of(manager)
    if not (profile := router.profile()).features:
        return check
    with contained("admitting a request to a router"):
        meta = argument(args, kwargs, 0, "request_meta")
        may_pass = bool(router.hooks and router.is_settled() and router.hooks.rest.lets_pass(meta))
        router.bypass(may_pass)
        if may_pass:
            let_pass(meta)
            return check
        request = routed(meta)
        if request.item_list:
            # Its items have been counted and admitted one by one.
            return _passing(check, manager)
        router.count_in(request, meta)
        if 0 <= profile.config.max_queued_requests <= manager.num_queued_requests:
            hooks = router.hooks if "admission" in profile.features else None
            if hooks and hooks.queue.displace_for(request.terms):
                return _passing(check, manager)
            if hooks and hooks.placement.report:
                hooks.placement.report("refused", request.terms)
            if request.tally:
                request.tally.drop(_clock.now())
    return check


@contextmanager
def _passing(check: Any, manager: Any) -> Iterator[None]:
    """A displaced request is counted until it wakes, so the check must not see the count."""
    with ExitStack() as stack:
        waiting, manager.num_queued_requests = manager.num_queued_requests, 0
        try:
            stack.enter_context(check)
        finally:
            manager.num_queued_requests = waiting
        yield


# 2. It is routed and sent.


def route(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    pending = argument(args, kwargs, 0, "pr")
    router = Router.of(owner._metrics_manager)
    if has_passed(pending.metadata):
        work, hooks = wrapped(*args, **kwargs), router.hooks
        return (
            hooks.watch_in_passing(pending, work) if hooks and hooks.rest.wants_to_watch() else work
        )
    if not (has_request(pending.metadata) or router.profile().features):
        return wrapped(*args, **kwargs)
    again = partial(owner.route_and_send_request, *args, **kwargs)
    hooks = router.hooks if owner.request_router else None
    return _route(pending, hooks, partial(wrapped, *args, **kwargs), again)


async def _route(
    pending: Any,
    hooks: RequestRouterHooks | None,
    until_accepted: Callable[[], Awaitable[Any]],
    again: Callable[[], Awaitable[Any]],
) -> Any:
    """The steps in a router, in order."""
    request, bundler = routed(pending.metadata), hooks and hooks.bundler

    async def attempt() -> Any:
        # It may share a bundle with others that are on their way.
        if bundler:
            bundler.expect(request, pending.metadata, again)
        try:
            # It waits for a replica (`Placement.choose`) and is sent (`Bundler.send`). Ray
            # repeats the two until a replica accepts it.
            result = await until_accepted()
        finally:
            if bundler:
                bundler.forget(request)
        # Its end will show how long such requests take, and whether the replica works.
        if hooks:
            with contained("following a request"):
                hooks.follow(pending.metadata, result)
        return result

    work: Callable[[], Awaitable[Any]] = attempt
    if hooks and hooks.retries.apply_to(request):
        work = partial(hooks.retries.until_served, request, pending, attempt)
    # The budget ends all of that, and the wait for the answer too.
    try:
        result = await _in_time(request, work)
    except BaseException:
        # It has failed, or its caller has given up.
        if request.tally and not request.runs:
            request.tally.drop(_clock.now())
        raise
    with contained("timing a request"):
        return _timed(request, result)
    return result


async def _in_time(request: Routed, work: Callable[[], Awaitable[Any]]) -> Any:
    cutoff = request.terms.cutoff
    return await (work() if cutoff == math.inf else within(cutoff, work))


def _timed(request: Routed, result: Any) -> Any:
    cutoff = request.terms.cutoff
    return result if cutoff == math.inf else TimedResult(result, cutoff, asyncio.get_running_loop())


# Ray's other ways to send.


def reserve(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    meta, work = argument(args, kwargs, 0, "pr").metadata, partial(wrapped, *args, **kwargs)
    if hooks := Router.of(owner._metrics_manager).hooks:
        # Ray's counts of reserved slots stay too high, and its own path would then shun a replica.
        with contained("waking a router"):
            hooks.rest.wake()
    return _in_time(routed(meta), work) if has_request(meta) else work()


async def dispatch(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    meta, result = argument(args, kwargs, 1, "request_meta"), await wrapped(*args, **kwargs)
    return _timed(routed(meta), result) if has_request(meta) else result


async def broadcast(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Ray does not check these, and sends them as soon as it knows the deployment."""
    meta, called_at = argument(args, kwargs, 0, "request_meta"), _clock.now()
    request = routed(meta) if has_request(meta) else Routed()
    results = await _in_time(request, partial(wrapped, *args, **kwargs))
    with contained("giving a broadcast its budget"):
        if "admission" in (profile := Router.of(owner._metrics_manager).profile()).features:
            request.terms = request.terms.under(profile.settings.admission, False, called_at)
    return [_timed(request, result) for result in results]


def assign_locally(wrapped: Any, router: Any, args: Any, kwargs: Any) -> Any:
    """In local testing mode, a call meets neither a router nor a replica."""
    terms, callee = NO_TERMS, router._user_callable_wrapper
    with contained("reading a local call's budget"):
        settings = settings_of(router._deployment_id.name, callee._deployment_config)
        stated = routed(argument(args, kwargs, 0, "request_meta")).terms
        terms = stated.under(settings.admission, False, _clock.now())
    if terms == NO_TERMS and not current.get():
        return wrapped(*args, **kwargs)
    context, served = copy_context(), with_terms(terms) or Request()
    context.run(enter, served)
    result = context.run(wrapped, *args, **kwargs).result()
    result.add_done_callback(lambda _: setattr(served, "terms", NO_TERMS))
    if terms.cutoff < math.inf:
        result = TimedResult(result, terms.cutoff, callee._user_code_event_loop)
    assigned: Future[Any] = Future()
    assigned.set_result(result)
    return assigned


# Attaching to a request router, and letting go.


def configure(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    router = Router.of(owner._metrics_manager)
    router.incoming = argument(args, kwargs, 0, "deployment_config")
    router.bypass(False)
    try:
        return wrapped(*args, **kwargs)
    finally:
        router.incoming = None


def request_router(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Runs several times for each request, for stock apps too, so the usual path does little.

    `configure` alone would not do: Ray binds that method before the first config imports us.
    """
    manager = vars(owner).get("_metrics_manager")
    if manager is None or (router := Router.of(manager)).is_settled():
        return wrapped(*args, **kwargs)
    withheld = None
    with contained("preparing a router"):
        given = owner._request_router_kwargs
        if KEY in given:
            owner._request_router_kwargs = {key: given[key] for key in given if key != KEY}
        if owner._request_router is None and features.ROUTER_QUEUE in router.profile().features:
            # Until we are attached, or Ray's first probes would double ours.
            withheld, owner._running_replicas = owner._running_replicas, None
    try:
        made = wrapped(*args, **kwargs)
    finally:
        if withheld is not None:
            owner._running_replicas = withheld
    if made is not None:
        with contained("attaching to a router"):
            router.settle(owner, made)
        if withheld is not None:
            made._update_running_replicas(withheld)
    return made


def let_go() -> None:
    for router in list(_routers):
        router.let_go()
        vars(router._manager).pop(_ATTRIBUTE, None)
