"""Delivers a streaming batch's chunks, and notices when nobody is listening any more.

Ray's consumer awaits a future, yields the chunk's `result`, and moves on to its `next_future`.
Closing that consumer tells us nothing, so we watch for it to let go of what it holds.
"""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from serve_ext._batching.call import Call, fail


class _Chunk:
    """One result of a stream, in the shape that Ray's consumer reads."""

    __slots__ = ("__weakref__", "next_future", "result")

    def __init__(self, result: Any, next_future: asyncio.Future[Any]) -> None:
        self.result = result
        self.next_future = next_future


class StreamFanout:
    """Hands each chunk of a streaming batch to the caller that it belongs to."""

    def __init__(
        self,
        calls: Sequence[Call],
        on_error: Callable[[], object] | None,
        on_deserted: Callable[[], object] | None,
    ) -> None:
        """With `on_error`, a chunk that is an exception is raised to its caller."""
        self.deserted = False
        self._loop = asyncio.get_running_loop()
        self._calls = calls
        self._on_error = on_error
        self._on_deserted = on_deserted
        # Each consumer holds its latest chunk for as long as it is open.
        self._latest: dict[Call, weakref.ref[_Chunk]] = {}
        self._listening = set(calls)
        self._someone_left = False
        for call in calls if on_deserted else ():
            self._watch(call)

    def send(self, results: Sequence[Any]) -> None:
        for call, result in zip(self._calls, results, strict=True):
            if call.future.done():
                continue
            # By identity: `==` on an array gives an array.
            if result is StopIteration or result is StopAsyncIteration:
                self._end(call)
            elif self._on_error and isinstance(result, BaseException):
                fail(call, result)
                self._on_error()
            else:
                chunk = _Chunk(result, self._loop.create_future())
                call.future.set_result(chunk)
                call.future = chunk.next_future
                if self._on_deserted:
                    self._latest[call] = weakref.ref(chunk, partial(self._let_go, call))
                    self._watch(call)

    def end(self) -> None:
        for call in self._calls:
            if not call.future.done():
                self._end(call)

    def disband(self) -> None:
        self._latest.clear()
        self._listening.clear()

    @staticmethod
    def _end(call: Call) -> None:
        call.future.set_exception(StopAsyncIteration())
        call.future.exception()

    def _watch(self, call: Call) -> None:
        call.future.add_done_callback(partial(self._settled, call))

    def _let_go(self, call: Call, _: object) -> None:
        # The collector may call this on any thread, or after the loop has closed.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(lambda: call.future.cancel())

    def _settled(self, call: Call, future: asyncio.Future[Any]) -> None:
        if future is not call.future or call not in self._listening:
            return
        self._listening.remove(call)
        self._someone_left |= future.cancelled()
        # A handler that has ended every stream itself is left to finish, as on stock.
        if self._on_deserted and self._someone_left and not self._listening:
            self.deserted = True
            self._on_deserted()
