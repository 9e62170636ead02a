"""Answers replicas' fetches of a request's body from its `Replay`."""

from typing import Any

from serve_ext import _log
from serve_ext._policy.replay import KEPT_BYTES, Message, Replay

# On a request's metadata, which a replica shows the proxy with each fetch.
_ATTEMPT = "_serve_ext_attempt"
# On the proxy's queue for one request, so that the two end together.
_REPLAY = "_serve_ext_replay"
_LOST = (
    f"A replica was lost after it took this request's body, and over {KEPT_BYTES // 1024} KiB "
    "is not kept for another. Send the request again."
)


def count_attempt(metadata: Any) -> None:
    vars(metadata)[_ATTEMPT] = vars(metadata).get(_ATTEMPT, 0) + 1


def fetch(wrapped: Any, proxy: Any, args: Any, kwargs: Any) -> Any:
    metadata = args[0] if args else kwargs.get("request_metadata")
    # Only our routers count attempts, so other apps' requests go straight through.
    if attempt := getattr(metadata, _ATTEMPT, None):
        with _log.contained("keeping a request's body"):
            queue = proxy.asgi_receive_queues.get(metadata.internal_request_id)
            if queue is not None:
                replay = vars(queue).setdefault(_REPLAY, Replay())
                return _read(replay, attempt, lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)


async def _read(replay: Replay, attempt: int, wait_for_more: Any) -> list[Message]:
    arrived: list[Message] = [] if replay.is_behind(attempt) else await wait_for_more()
    unread: list[Message] | None = arrived
    with _log.contained("replaying a request's body"):
        unread = replay.read(attempt, arrived)
    if unread is None:
        # A builtin, as the replica that unpickles it may lack the plugin.
        raise RuntimeError(_LOST)
    return unread
