"""Stands in for `ASGIDIReceiveProxy`, for a request from HAProxy whose body has come whole.

Ray gives each request a task that copies its messages and waits for a disconnect. Here uvicorn's
own record of the request tells of that.
"""

import asyncio
from typing import Any

from serve_ext._futures import resolve
from serve_ext._log import contained
from serve_ext._ray import features
from serve_ext._ray.this_replica import here

_UVICORN = "uvicorn.protocols.http.httptools_impl"


def listen(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if features.DISCONNECTS in here.profile.features and len(args) == 3 and not kwargs:
        with contained("taking a request from uvicorn"):
            cycle, loop = getattr(args[1], "__self__", None), asyncio.get_running_loop()
            if type(cycle).__module__ == _UVICORN and args[2] is loop and _is_whole(cycle):
                return _Arrived(cycle, loop)
    return wrapped(*args, **kwargs)


def _is_whole(cycle: Any) -> bool:
    """And unread. While it is not reading, uvicorn sees no disconnect."""
    is_to_come = cycle.more_body or cycle.flow.read_paused or cycle.waiting_for_100_continue
    return bool(cycle.message_event.is_set() and not is_to_come)


class _Arrived:
    """ASGI's `receive`. To uvicorn, it is the event that says that there is news."""

    def __init__(self, cycle: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._body: bytes | None = bytes(cycle.body)
        self._over: asyncio.Future[None] = loop.create_future()
        self._readers: list[asyncio.Future[None]] = []
        # A middleware may listen to uvicorn too.
        self._event, cycle.message_event, cycle.body = cycle.message_event, self, cycle.body[:0]
        self.wait, self.clear = self._event.wait, self._event.clear
        self.clear()
        if cycle.disconnected:
            self.set()

    def fetch_until_disconnect_task(self) -> asyncio.Future[None]:
        return self._over

    def set(self) -> None:
        """The client has left, or the response is complete."""
        self._event.set()
        for future in (*self._readers, self._over):
            resolve(future, None)

    async def __call__(self) -> dict[str, Any]:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        if not self._over.done():
            self._readers.append(reader := self._over.get_loop().create_future())
            try:
                await reader
            finally:
                self._readers.remove(reader)
        return {"type": "http.disconnect"}
