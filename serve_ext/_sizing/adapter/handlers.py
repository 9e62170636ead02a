"""Runs each request's handler under a permit, on the loop of the user's code."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import ray

from serve_ext import _permits
from serve_ext._context import give_back, of_a_request
from serve_ext._permits import Permits, Place

_RAY = os.path.dirname(ray.__file__)
_BATCHING = os.path.join(_RAY, "serve", "batching.py")
# On a deployment's response.
_IS_SIZED_FOR = "_serve_ext_is_sized_for"


class Admitted:
    """One request, from its admission."""

    def __init__(self, permits: Callable[[], Permits], held: int) -> None:
        self.permits, self.place = permits, Place()
        # How many requests the replica held, with this one.
        self.held, self.since = held, time.monotonic()
        self.give_back = give_back.get()
        self._fate: dict[None, str] = {}

    def decide(self, fate: str) -> bool:
        """Two threads may race to start it and to give it back. The first wins."""
        return self._fate.setdefault(None, fate) == fate


current: ContextVar[Admitted | None] = of_a_request(ContextVar("admitted", default=None))


def is_users_work(coroutine: Any) -> bool:
    """Ray's own tasks, such as the listener for a disconnect, hold nothing of the user's."""
    path = getattr(getattr(coroutine, "cr_code", None), "co_filename", "")
    return path == _BATCHING or not path.startswith(_RAY + os.sep)


@asynccontextmanager
async def _permit(request: Admitted) -> AsyncIterator[Permits]:
    permits = request.permits()
    _permits.current.set(request.place)
    try:
        await permits.enter(request.place)
        if not request.decide("start"):
            raise asyncio.CancelledError
        yield permits
    finally:
        permits.leave(request.place)


async def _run(request: Admitted, start: Callable[[], Any], may_park: bool = True) -> Any:
    async with _permit(request) as permits:
        return await (permits.run(request.place, start()) if may_park else start())


async def _relay(request: Admitted, chunks: Any) -> AsyncIterator[Any]:
    async with _permit(request) as permits, aclosing(chunks):
        while True:
            try:
                chunk = await permits.run(request.place, anext(chunks))
            except StopAsyncIteration:
                return
            yield chunk


def call(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (request := current.get()):
        return wrapped(*args, **kwargs)
    return _run(request, lambda: wrapped(*args, **kwargs))


def call_http(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (request := current.get()):
        return wrapped(*args, **kwargs)
    # A WebSocket would come back from a batch only to hold its permit while it idles.
    return _run(request, lambda: wrapped(*args, **kwargs), may_park=args[2]["type"] == "http")


def call_stream(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def on_this_loop(request: Admitted) -> Any:
        return _relay(request, await wrapped(*args, **kwargs))

    if not (request := current.get()):
        return wrapped(*args, **kwargs)
    return call(wrapped, _, args, kwargs) if kwargs.get("enqueue") else on_this_loop(request)


def mark_as_sized_for(response: Any) -> None:
    vars(response)[_IS_SIZED_FOR] = True


def parked_for(response: Any) -> AbstractContextManager[None]:
    return _permits.downstream() if _IS_SIZED_FOR in vars(response) else nullcontext()


def await_response(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    def parked() -> Generator[Any, Any, Any]:
        with _permits.downstream():
            return (yield from wrapped(*args, **kwargs))

    return parked() if _IS_SIZED_FOR in vars(response) else wrapped(*args, **kwargs)


def read_response(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Awaitable[Any]:
    async def parked() -> Any:
        with _permits.downstream():
            return await wrapped(*args, **kwargs)

    return parked() if _IS_SIZED_FOR in vars(response) else wrapped(*args, **kwargs)
