"""Sends an HTTP body along with its request, which saves the replica two calls to the proxy.

The proxy's queue keeps the body, so a retry finds it there, by whichever path it goes.
"""

import asyncio
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from serve_ext._ray.metadata import routed
from serve_ext._ray.names import DISCONNECT_DISABLED_HEADER
from serve_ext._transport import wire
from serve_ext._transport.receiver import Bundled

_NO_CANCEL = DISCONNECT_DISABLED_HEADER.encode()
_LASTING_S = 1.0


def is_websocket(pending: Any) -> bool:
    # Opening every request would cost more than this look at its bytes.
    pickled = pending.args[0]
    return b"websocket" in pickled and pickle.loads(pickled).asgi_scope["type"] == "websocket"


def is_awaited(pending: Any) -> bool:
    return not (routed(pending.metadata).may_be_fetched or _messages(pending))


def catch_up(then: Callable[[], None]) -> None:
    """The proxy queues a body in a task of its own, which the router's thread often outruns."""
    here, there = asyncio.get_running_loop(), _proxy()._start_http_server_task.get_loop()
    # One turn runs that task. Another reads a body that came in a packet after its headers.
    there.call_soon_threadsafe(there.call_soon, here.call_soon_threadsafe, then)


def arrived_whole(pending: Any) -> bytes | None:
    """Runs in the proxy, perhaps not on its thread, so it only looks."""
    messages = _messages(pending)
    is_whole = messages and messages[-1]["type"] == "http.request" and not messages[-1]["more_body"]
    if (
        is_whole
        and not routed(pending.metadata).may_be_fetched
        # Such a request hears of a disconnect only by listening to the proxy all along.
        and _NO_CANCEL not in pending.args[0]
        and sum(len(each["body"]) for each in messages) <= wire.LARGEST_PAYLOAD
    ):
        return b"".join(each["body"] for each in messages)
    routed(pending.metadata).may_be_fetched = True
    return None


def _proxy() -> Any:
    worker = ray._private.worker.global_worker
    return worker.actors[worker.actor_id]


def _messages(pending: Any) -> list[dict[str, Any]]:
    queue = _proxy().http_proxy.asgi_receive_queues.get(pending.metadata.internal_request_id)
    return list(queue._message_queue) if queue else []


class _Receive:
    """ASGI's `receive` for a bundled request."""

    def __init__(self, from_proxy: Any, request: Bundled) -> None:
        self._from_proxy = from_proxy
        self._request = request

    async def __call__(self) -> dict[str, Any]:
        message: dict[str, Any] = await self._from_proxy()
        if message["type"] == "http.disconnect":
            # On Ray's path the cancellation comes first, and so spares the calls made from now on.
            self._request.adopts = False
        return message


class Fetched(_Receive):
    """The `receive` of a request whose body is still with the proxy. Ray starts the fetching."""

    async def fetch_until_disconnect(self) -> None:
        await self._from_proxy.fetch_until_disconnect()


class Carried(_Receive):
    """The `receive` of a request whose body has come along in its bundle.

    A client that leaves gets its request cancelled, so the proxy has little more to tell: that the
    response is complete, or that the proxy itself has died. Only a request that lasts asks it.
    """

    def __init__(self, body: bytes, from_proxy: Any, request: Bundled) -> None:
        super().__init__(from_proxy, request)
        self._body: bytes | None = body
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._listening: asyncio.Task[None] | None = None

    async def __call__(self) -> dict[str, Any]:
        if self._body is not None and not self._request.is_cancelled:
            # Starlette's `is_disconnected` throws away what it can get without waiting.
            await asyncio.sleep(0)
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        if self._request.is_cancelled or not (task := self._request.task):
            return {"type": "http.disconnect"}
        if not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_LASTING_S, self._listen)
            self._loop.call_soon_threadsafe(task.add_done_callback, partial(self._ended, loop))
        while True:
            message = await super().__call__()
            if message["type"] != "http.request":
                return message

    def _listen(self) -> None:
        # It ends by itself, when the proxy is done with the request.
        self._listening = asyncio.create_task(self._from_proxy.fetch_until_disconnect())

    def _ended(self, handlers_loop: asyncio.AbstractEventLoop, _: object) -> None:
        def disconnect() -> None:
            if self._timer and not self._listening:
                self._timer.cancel()
                self._from_proxy._disconnect_message = message = {"type": "http.disconnect"}
                self._from_proxy.queue.put_nowait(message)

        handlers_loop.call_soon_threadsafe(disconnect)
