"""Answers replicas' fetches of an HTTP body, or of a gRPC client's stream, from a `Replay`."""

import asyncio
import pickle
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from typing import Any

from ray.serve._private.common import gRPCStreamingRequest

from serve_ext._routing.policy.replay import KEPT_BYTES, Replay
from serve_ext.extension import contained

# On a request's metadata, which a replica shows the proxy with each fetch of a body.
_ATTEMPT = "_serve_ext_attempt"
# A fetch from a gRPC stream shows only the session's id, so the attempt goes after that and this.
_SESSION_MARK = "#serve_ext:"
# No pickled gRPCStreamingRequest is longer, so other requests' payloads need not be opened.
_LONGEST_SESSION_BYTES = 1024
# On the proxy's own record of one request, so that the two end together.
_REPLAY = "_serve_ext_replay"
_LOST = (
    f"A replica was lost after it took this request's body, and over {KEPT_BYTES // 1024} KiB "
    "is not kept for another. Send the request again."
)


def count_attempt(request: Any) -> None:
    metadata = request.metadata
    attempt = vars(metadata)[_ATTEMPT] = vars(metadata).get(_ATTEMPT, 0) + 1
    if metadata.is_grpc_request and len(request.args[0]) <= _LONGEST_SESSION_BYTES:
        session = pickle.loads(request.args[0])
        if isinstance(session, gRPCStreamingRequest):
            session_id = session.session_id.partition(_SESSION_MARK)[0]
            session.session_id = f"{session_id}{_SESSION_MARK}{attempt}"
            request.args = [pickle.dumps(session), *request.args[1:]]


def fetch(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    metadata = args[0] if args else kwargs.get("request_metadata")
    # Only our routers count attempts, so other apps' requests go straight through.
    if attempt := getattr(metadata, _ATTEMPT, None):
        with contained("keeping a request's body"):
            queue = proxy.asgi_receive_queues.get(metadata.internal_request_id)
            if queue is not None:
                if _REPLAY not in vars(queue):
                    vars(queue)[_REPLAY] = Replay(asgi_bytes)
                return _read(vars(queue)[_REPLAY], attempt, lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)


def fetch_message(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    session_id, _, attempt = (args[0] if args else kwargs["session_id"]).partition(_SESSION_MARK)
    if attempt:
        with contained("keeping a client's stream"):
            if session := proxy._streaming_sessions.get(session_id):
                state = vars(session[1])
                if _REPLAY not in state:
                    state[_REPLAY] = _ClientStream()
                return state[_REPLAY].next(int(attempt), lambda: wrapped(session_id))
    return wrapped(session_id)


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
