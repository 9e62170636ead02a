"""Requests that HAProxy sends straight to a replica, which then does a proxy's work too."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import ray
from grpc import StatusCode
from starlette.responses import PlainTextResponse

from serve_ext import _clock
from serve_ext._core.request import NO_TERMS, Terms, current, enter, with_terms
from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._ray import features, proxy
from serve_ext._ray.board import StoredBoard
from serve_ext._ray.metadata import served
from serve_ext._ray.names import HAS_HAPROXY
from serve_ext._ray.outcomes.kinds import of_status
from serve_ext._ray.this_replica import here
from serve_ext._ray.timeouts import REFUSAL
from serve_ext._routing.ejection import SERVED, EjectionLog
from serve_ext._routing.self_ejection import SelfEjector

_MESSAGE = f"{REFUSAL} due to backpressure"
# Makes the answer to the running request a refusal. Only a replica with a bounded queue sets it.
refusing: ContextVar[Callable[[], None] | None] = ContextVar("serve_ext_refusing", default=None)


def read_headers(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    """Read a request's terms as a proxy would. Returns the timeout for Ray."""
    timeout_s = wrapped(*args, **kwargs)
    if "admission" in here.profile.features:
        with contained("reading a request's headers"):
            headers, admission = (
                argument(args, kwargs, 0, "headers"),
                here.profile.settings.admission,
            )
            terms = proxy.http_terms(headers, ray_replica._http_options.request_timeout_s)
            if admission.tenant_header:
                terms = proxy.with_tenant(terms, headers, admission.tenant_header.encode())
            if terms is not NO_TERMS or current.get():
                enter(with_terms(terms))
            if admission.timeout_s:
                return min(timeout_s or math.inf, admission.timeout_s)
    return timeout_s


def stated_terms(ray_replica: Any, meta: Any) -> Terms:
    """What the client has asked for."""
    if meta.is_http_request:
        return arrived.terms if (arrived := current.get()) else NO_TERMS
    terms = proxy.grpc_terms(meta.grpc_context, ray_replica._grpc_options.request_timeout_s)
    if header := here.profile.settings.admission.tenant_header:
        return proxy.with_tenant(terms, dict(meta.grpc_context.invocation_metadata()), header)
    return terms


def make_room(ray_replica: Any, meta: Any) -> bool:
    """The queue is full. Returns True if another request has been refused in this one's stead."""
    if not (here.slots and "admission" in here.profile.features) or ray_replica._quiescing:
        return False
    terms = stated_terms(ray_replica, meta).under(
        here.profile.settings.admission, True, _clock.now()
    )
    return here.slots.displace_for(terms)


def _has_a_bounded_queue() -> bool:
    profile = here.profile
    return "admission" in profile.features and profile.config.max_queued_requests != -1


def serve_http(wrapped: Any, ray_replica: Any, args: Any, kwargs: Any) -> Any:
    async def serve_or_refuse(scope: Any, receive: Any, send: Any) -> None:
        refused: list[None] = []
        refusing.set(lambda: refused.append(None))
        await wrapped(*args, **kwargs)
        if refused:
            answer = ray_replica._deployment_config.backpressure_config
            headers = (
                {"retry-after": str(math.ceil(answer.retry_after_s))}
                if answer.retry_after_s
                else {}
            )
            await PlainTextResponse(_MESSAGE, answer.status_code, headers)(scope, receive, send)

    if _has_a_bounded_queue() and len(args) == 3 and args[0]["type"] == "http":
        return serve_or_refuse(*args)
    return wrapped(*args, **kwargs)


def copy_grpc_context(wrapped: Any, copy: Any, args: Any, kwargs: Any) -> None:
    """Ray copies a request's gRPC context, and keeps neither its deadline nor a way to refuse."""
    wrapped(*args, **kwargs)
    with contained("reading a gRPC request's context"):
        proxy.keep_grpc_deadline(copy, context := argument(args, kwargs, 0, "grpc_context"))

        def refuse() -> None:
            context.set_code(StatusCode.RESOURCE_EXHAUSTED)
            context.set_details(_MESSAGE)

        if _has_a_bounded_queue():
            refusing.set(refuse)


# Ejection.


def configure_ejection() -> None:
    """For the replica of an ingress that may have peers."""
    ray_replica, profile, slots = here.ray_replica, here.profile, here.slots
    config = profile.config
    has_peers = config.autoscaling_config or config.num_replicas != 1
    has_peers = has_peers and (here.ejector or profile.settings.routing.eject is not False)
    is_behind_haproxy = HAS_HAPROXY and ray_replica._ingress
    if not (
        slots and has_peers and is_behind_haproxy and features.SELF_EJECTION in profile.features
    ):
        return
    if not here.ejector:
        deployment, name = ray_replica._deployment_id, ray_replica._replica_id.unique_id
        tags = {"application": deployment.app_name, "deployment": deployment.name}
        here.ejector = SelfEjector(
            name,
            StoredBoard(deployment, name),
            lambda: (slots.held() + ray_replica._num_queued_requests, slots.limit()),
            time.time,
            EjectionLog(str(deployment), **tags, actor_id=ray.get_runtime_context().get_actor_id()),
        )
    router = config.request_router_config
    other_class = None if router.is_default_request_router() else "its router class"
    here.ejector.log.configure(profile.settings.routing.eject, other_class)


async def check_health(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The check that HAProxy makes. The controller's is another, and still passes."""
    is_healthy, message = await wrapped(*args, **kwargs)
    with contained("answering HAProxy's health check"):
        if is_healthy and here.ejector and here.ejector.fails_a_check():
            return False, "EJECTED"
    return is_healthy, message


def judge(ejector: SelfEjector, meta: Any, error: Any, status: str | None, seconds: float) -> None:
    """Tell the ejector how a request has ended."""
    if meta.session_id:
        ejector.log.meet_a_session()
    if status == "OK" and (code := meta.grpc_context.code()):
        # Ray calls it a success, whatever code the handler has set.
        status = code.name
    if error is None and status in ("200", "OK") and ejector.health.state == "in":
        ejector.ended(SERVED, seconds, "", None)
        return
    if status in ("408", "499", "DEADLINE_EXCEEDED"):
        ejector.overloaded()
    tie = meta.multiplexed_model_id or meta.session_id
    ejector.ended(of_status(status, error), seconds, tie, served(meta).watched)
