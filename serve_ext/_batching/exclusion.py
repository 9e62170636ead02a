"""Keeps a plain `def` model from running while the deployment's `reconfigure` does.

A model must never see half of a new configuration. So the two share a readers-writer lock, whose
writer is each step of an `async def reconfigure`, or the whole of a plain one.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

from serve_ext._steps import stepwise

T = TypeVar("T")
_LOOK_AGAIN_S = 0.002
# Within a plain `reconfigure`, this releases the lock.
_release_early: ContextVar[Callable[[], None] | None] = ContextVar("release_early", default=None)


class Exclusion:
    """One process's lock between the threads of its models and `reconfigure`."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = self._wanted = 0
        self._is_held = False

    @contextmanager
    def shared(self, is_nested: bool) -> Iterator[None]:
        """Hold the lock as a reader, around one run of a model.

        A run that `is_nested` may be what a running model waits for, so it passes a waiting writer.
        """
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_held or (self._wanted and not is_nested)))
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1

    def each_shared(
        self, chunks: Generator[Any, None, Any], is_nested: bool
    ) -> Generator[Any, None, None]:
        """A streaming model lets `reconfigure` in between two chunks, as it does on stock."""
        end = object()
        with closing(chunks):
            while True:
                with self.shared(is_nested):
                    chunk = next(chunks, end)
                if chunk is end:
                    return
                yield chunk

    async def alone(self, work: Awaitable[T]) -> T:
        """Models run whenever `work` is suspended, so it may wait for one."""
        return await stepwise(work, self._acquire, self._release)

    async def alone_throughout(self, work: Awaitable[T]) -> T:
        """Hold the lock as the writer until `work` ends, or until it calls a model."""
        token = _release_early.set(release := cache(self._release))
        try:
            await self._acquire()
            return await work
        finally:
            release()
            _release_early.reset(token)

    def before_a_call(self) -> None:
        """The running code is about to wait for a model, so it must not keep that from running."""
        if release := _release_early.get():
            release()

    async def _acquire(self) -> None:
        with self._changed:
            self._wanted += 1
        while not self._is_free():
            await asyncio.sleep(_LOOK_AGAIN_S)

    def _is_free(self) -> bool:
        with self._changed:
            self._is_held = not self._running
            return self._is_held

    def _release(self) -> None:
        with self._changed:
            self._wanted, self._is_held = self._wanted - 1, False
            self._changed.notify_all()


EXCLUSION = Exclusion()
