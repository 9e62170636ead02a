"""Reads the terms that a client states: in a proxy, or under HAProxy in the replica."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray.serve._private.constants import SERVE_HTTP_REQUEST_TIMEOUT_S_HEADER
from ray.serve._private.http_util import parse_request_timeout_header

from serve_ext._admission import scope
from serve_ext._admission.adapter.config import options_of
from serve_ext._admission.policy.terms import NO_TERMS, PRIORITY_HEADER, Terms, priority_named
from serve_ext.extension import contained

# On Ray's copy of a gRPC context, which leaves the deadline out.
_TIME_REMAINING = "_serve_ext_time_remaining"
_HEADERS = {PRIORITY_HEADER.encode(), SERVE_HTTP_REQUEST_TIMEOUT_S_HEADER.encode()}


def _stated(priority: str | None, *timeouts: float | None) -> Terms:
    least_s = min((each for each in timeouts if each is not None), default=math.inf)
    return Terms(scope.clock() + least_s, priority_named(priority))


def _configured(timeout_s: float | None) -> float | None:
    """Ray reads 0 and less as no timeout."""
    return timeout_s if timeout_s and timeout_s > 0 else None


def of_http(headers: Mapping[bytes, bytes], timeout_s: float | None) -> Terms:
    if not timeout_s and _HEADERS.isdisjoint(headers):
        return NO_TERMS
    asked_s = None
    with suppress(UnicodeDecodeError):
        asked_s = parse_request_timeout_header(headers, None)
    priority = headers.get(PRIORITY_HEADER.encode(), b"").decode(errors="replace")
    return _stated(priority, asked_s, _configured(timeout_s))


def of_grpc(context: Any, timeout_s: float | None) -> Terms:
    priority = dict(context.invocation_metadata()).get(PRIORITY_HEADER)
    return _stated(priority, vars(context).get(_TIME_REMAINING), _configured(timeout_s))


def _enter(terms: Terms) -> None:
    # Always set, as a server may reuse a context for a connection's next request.
    scope.current.set(None if terms == NO_TERMS else scope.Scope(terms))


def _proxy_request(args: Any, kwargs: Any) -> Any:
    return kwargs["proxy_request"] if "proxy_request" in kwargs else args[3]


def http_in_proxy(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    with contained("reading a request's headers"):
        _enter(of_http(dict(_proxy_request(args, kwargs).headers), proxy.request_timeout_s))
    return wrapped(*args, **kwargs)


def grpc_in_proxy(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    with contained("reading a request's metadata"):
        context = _proxy_request(args, kwargs).ray_serve_grpc_context
        _enter(of_grpc(context, proxy.request_timeout_s))
    return wrapped(*args, **kwargs)


def keep_grpc_deadline(wrapped: Any, copy: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with contained("reading a gRPC deadline"):
        original = args[0] if args else kwargs["grpc_context"]
        # Users' tests build these from stand-ins.
        if ask := getattr(original, "time_remaining", None):
            vars(copy)[_TIME_REMAINING] = ask()


def http_in_replica(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    """Returns the timeout that Ray enforces."""
    timeout_s = wrapped(*args, **kwargs)
    with contained("reading a request's headers"):
        if options := options_of(replica):
            _enter(of_http(args[0], replica._http_options.request_timeout_s))
            if options.timeout_s:
                return min(timeout_s or math.inf, options.timeout_s)
    return timeout_s
