"""A request's steps in the proxy. Under HAProxy, the replica takes the first of them.

It then goes to a router in the same process (`router.py`). A replica fetches its body from here,
unless that has travelled in a bundle.
"""

import asyncio
import math
import pickle
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from serve_ext import _clock
from serve_ext._core.request import NO_TERMS, NORMAL, PRIORITIES, Terms, enter, with_terms
from serve_ext._core.tenants import name_of
from serve_ext._hooks import argument, with_argument
from serve_ext._log import contained
from serve_ext._ray.metadata import has_request, served
from serve_ext._ray.names import TIMEOUT_HEADER, gRPCStreamingRequest, parse_request_timeout_header
from serve_ext._routing.replay import KEPT_BYTES, Replay

_PRIORITY_HEADER = "x-request-priority"
_HEADERS = {_PRIORITY_HEADER.encode(), TIMEOUT_HEADER.encode()}
# On Ray's copy of a gRPC context, which leaves the deadline out.
_TIME_REMAINING = "_serve_ext_time_remaining"
# On the proxy's own record of one request, so that the two end together.
_REPLAY = "_serve_ext_replay"
# A fetch from a gRPC stream shows only the session's id, so the attempt goes after that and this.
_SESSION_MARK = "#serve_ext:"
# No pickled gRPCStreamingRequest is longer, so other requests' payloads need not be opened.
_LONGEST_SESSION_BYTES = 1024
_LOST = (
    f"A replica was lost after it took this request's body, and over {KEPT_BYTES // 1024} KiB "
    "is not kept for another. Send the request again."
)

# The headers of the HTTP request that the proxy is handling.
_headers: ContextVar[Mapping[bytes, bytes] | None] = ContextVar("serve_ext_headers", default=None)


def receive(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    """A request has come to the HTTP or the gRPC proxy."""
    with contained("reading a request's headers"):
        # 1. The client states its terms. The proxy's own timeout bounds them.
        arrived, timeout_s = argument(args, kwargs, 3, "proxy_request"), proxy.request_timeout_s
        if hasattr(arrived, "ray_serve_grpc_context"):
            terms = grpc_terms(arrived.ray_serve_grpc_context, timeout_s)
        else:
            _headers.set(headers := dict(arrived.headers))
            terms = http_terms(headers, timeout_s)
        # 2. They are in force from here on. Always set, as a connection may reuse its context.
        enter(with_terms(terms))
    # 3. Ray makes a handle call of it, which `metadata.stamp` gives those terms.
    return wrapped(*args, **kwargs)


def http_terms(headers: Mapping[bytes, bytes], timeout_s: float | None) -> Terms:
    if not timeout_s and _HEADERS.isdisjoint(headers):
        return NO_TERMS
    asked_s = None
    with suppress(UnicodeDecodeError):
        asked_s = parse_request_timeout_header(headers, None)
    priority = headers.get(_PRIORITY_HEADER.encode(), b"").decode(errors="replace")
    return _stated(priority, asked_s, timeout_s)


def grpc_terms(context: Any, timeout_s: float | None) -> Terms:
    priority = dict(context.invocation_metadata()).get(_PRIORITY_HEADER, "")
    return _stated(priority, vars(context).get(_TIME_REMAINING), timeout_s)


def with_tenant(terms: Terms, headers: Mapping[Any, Any], header: str | bytes) -> Terms:
    given = headers.get(header)
    return terms._replace(tenant=name_of(given)) if given else terms


def with_clients_tenant(terms: Terms, meta: Any, header: str) -> Terms:
    """For a router in the proxy, which is the first to know which header names the tenant."""
    if meta.is_grpc_request:
        return with_tenant(terms, dict(meta.grpc_context.invocation_metadata()), header)
    return with_tenant(terms, _headers.get() or {}, header.encode())


def _stated(priority: str, asked_s: float | None, configured_s: float | None) -> Terms:
    # Ray reads a configured timeout of 0 or less as none.
    least_s = configured_s if configured_s and configured_s > 0 else math.inf
    deadline = _clock.now() + (least_s if asked_s is None else min(asked_s, least_s))
    name = priority.strip().lower()
    return Terms(deadline, PRIORITIES.index(name) if name in PRIORITIES else NORMAL)


def keep_grpc_deadline(copy: Any, context: Any) -> None:
    # Users' tests build these from stand-ins.
    if ask := getattr(context, "time_remaining", None):
        vars(copy)[_TIME_REMAINING] = ask()


# Each attempt at a request reads its body from the start.


def mark_session(pending: Any, attempt: int) -> None:
    """Add the attempt's number to the session id of a gRPC client's stream."""
    if pending.metadata.is_grpc_request and len(pending.args[0]) <= _LONGEST_SESSION_BYTES:
        session = pickle.loads(pending.args[0])
        if isinstance(session, gRPCStreamingRequest):
            session_id = session.session_id.partition(_SESSION_MARK)[0]
            session.session_id = f"{session_id}{_SESSION_MARK}{attempt}"
            pending.args = [pickle.dumps(session), *pending.args[1:]]


def fetch_body(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    with contained("keeping a request's body"):
        metadata = argument(args, kwargs, 0, "request_metadata")
        # Only our routers count attempts, so other apps' requests go straight through.
        if has_request(metadata) and (attempt := served(metadata).attempt):
            queue = proxy.asgi_receive_queues.get(metadata.internal_request_id)
            if queue is not None:
                if _REPLAY not in vars(queue):
                    vars(queue)[_REPLAY] = Replay(asgi_bytes)
                return _read(vars(queue)[_REPLAY], attempt, lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)


def fetch_message(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    session_id, _, attempt = argument(args, kwargs, 0, "session_id").partition(_SESSION_MARK)
    args, kwargs = with_argument(args, kwargs, 0, "session_id", session_id)
    if attempt:
        with contained("keeping a client's stream"):
            if session := proxy._streaming_sessions.get(session_id):
                state = vars(session[1])
                if _REPLAY not in state:
                    state[_REPLAY] = _ClientStream()
                return state[_REPLAY].next(int(attempt), lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)


def asgi_bytes(message: dict[str, Any]) -> int:
    return sum(len(message.get(key) or "") for key in ("body", "bytes", "text"))


class _ClientStream:
    """One gRPC client's messages, each as Ray gives it: (has more, the message, is cancelled)."""

    def __init__(self) -> None:
        self._replay = Replay(lambda item: item[1].ByteSize() if item[0] else 0)
        self._unread: defaultdict[int, deque[Any]] = defaultdict(deque)
        # A lost replica's fetch may still be open, and Ray's stream allows one reader at a time.
        self._reading = asyncio.Lock()

    async def next(self, attempt: int, receive: Callable[[], Awaitable[Any]]) -> Any:
        async def wait_for_more() -> list[Any]:
            async with self._reading:
                return [] if self._replay.is_behind(attempt) else [await receive()]

        unread = self._unread[attempt]
        if not unread:
            unread += await _read(self._replay, attempt, wait_for_more)
        return unread.popleft()


async def _read(replay: Replay, attempt: int, wait_for_more: Any) -> list[Any]:
    arrived: list[Any] = [] if replay.is_behind(attempt) else await wait_for_more()
    unread: list[Any] | None = arrived
    with contained("replaying a request's body"):
        unread = replay.read(attempt, arrived)
    if unread is None:
        # A builtin, as the replica that unpickles it may lack the plugin.
        raise RuntimeError(_LOST)
    return unread
