"""Puts a request's terms in force while a replica serves it."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from serve_ext._admission import scope
from serve_ext._admission.adapter import ingress, metadata
from serve_ext._admission.adapter.config import options_of
from serve_ext._admission.adapter.metrics import report_for
from serve_ext._admission.adapter.slot_queue import SlotQueue
from serve_ext._admission.adapter.timeout import within
from serve_ext._admission.policy.terms import NO_TERMS, Terms, on_arrival
from serve_ext.extension import contained

# On a request's metadata, if no router enforces the deployment's timeout.
_CUTOFF = "_serve_ext_cutoff"


def begin_request(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    serving = wrapped(*args, **kwargs)
    with contained("reading a request's budget"):
        if options := options_of(replica):
            meta = args[0] if args else kwargs["request_metadata"]
            if meta.is_direct_ingress:
                _order_slots(replica)
            stated = _stated(replica, meta)
            terms = on_arrival(stated, options, meta.is_direct_ingress, scope.clock())
            if terms.deadline < stated.deadline:
                vars(meta)[_CUTOFF] = terms.cutoff
            if terms != NO_TERMS or scope.current.get():
                return _under(terms._replace(cutoff=math.inf), serving)
    return serving


def _stated(replica: Any, meta: Any) -> Terms:
    if not meta.is_direct_ingress:
        return metadata.read(meta)
    if meta.is_http_request:
        return scope.terms()
    return ingress.of_grpc(meta.grpc_context, replica._grpc_options.request_timeout_s)


def _order_slots(replica: Any) -> None:
    slots, deployment = replica._semaphore, replica._deployment_id
    if not (isinstance(slots._waiters, SlotQueue) or slots._waiters):
        slots._waiters = SlotQueue(report_for(deployment.app_name, deployment.name, "replica"))


@contextmanager
def _under(terms: Terms, serving: Any) -> Iterator[Any]:
    scope.current.set(own := scope.Scope(terms))
    try:
        with serving as value:
            yield value
    finally:
        own.close()


def call_method(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Enforces the deployment's timeout for a caller that runs without the plugin."""
    if args and (cutoff := vars(args[0]).get(_CUTOFF)):
        return asyncio.ensure_future(within(cutoff, partial(wrapped, *args, **kwargs)))
    return wrapped(*args, **kwargs)
