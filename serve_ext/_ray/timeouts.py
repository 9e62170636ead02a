"""How a request ends unserved: with `TimeoutError` when its budget runs out, or by a refusal."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any, cast

import wrapt
from async_timeout import timeout
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RequestCancelledError

from serve_ext import _clock
from serve_ext._core.request import OUT_OF_TIME

# Ray's own refusal begins with these words too.
REFUSAL = "Request dropped"
SHED = (
    "as it would not be answered in time, with {} waiting, and admission.shed is on. "
    "Try again later, or allow it more time."
)
DISPLACED = (
    "for one of a higher priority or of a tenant that has had less, with {} waiting and "
    "max_queued_requests reached."
)


def backpressure(config: Any, waiting: int, why: str) -> Exception:
    """Ray's own error, with the true reason and the status that the deployment has chosen."""
    error: Any = BackPressureError(waiting, waiting)
    if config is not None:
        most, answer = config.max_queued_requests, config.backpressure_config
        most = waiting if most == -1 else min(most, waiting)
        error = BackPressureError(waiting, most, answer.status_code, answer.retry_after_s)
    error._message = f"{REFUSAL} {why.format(waiting)}"
    return cast(Exception, error)


def is_out_of_time(error: BaseException) -> bool:
    """Whether a budget raised it, here or downstream. An app's own timeouts are its own."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return isinstance(cause, TimeoutError) and cause.args == (OUT_OF_TIME,)


async def within(cutoff: float, work: Callable[[], Awaitable[Any]]) -> Any:
    if (left_s := cutoff - _clock.now()) <= 0:
        raise TimeoutError(OUT_OF_TIME)
    limit = timeout(left_s)
    try:
        async with limit:
            return await work()
    except asyncio.TimeoutError:
        if limit.expired:
            raise TimeoutError(OUT_OF_TIME) from None
        raise


class TimedResult(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """A `ReplicaResult` that is cancelled at the cutoff. One that ended in time stays readable."""

    def __init__(self, result: Any, cutoff: float, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(result)
        self._self_cutoff = cutoff
        self._self_has_expired = False
        # Set once the request has ended or expired.
        self._self_settled = settled = threading.Event()
        timers: list[asyncio.TimerHandle] = []

        def arm() -> None:
            if not settled.is_set():
                timers.append(loop.call_later(cutoff - _clock.now(), self._expire))

        def ended(_: object) -> None:
            settled.set()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: timers.pop().cancel() if timers else None)

        loop.call_soon_threadsafe(arm, context=Context())
        result.add_done_callback(ended)

    def get(self, timeout_s: float | None) -> Any:
        # Not left to the timer, as a handler may be blocking its loop.
        left_s = max(0.0, self._self_cutoff - _clock.now())
        if timeout_s is not None and timeout_s < left_s:
            if not self._self_settled.wait(timeout_s):
                raise GetTimeoutError("Get timed out: some object(s) not ready.")
        elif not self._self_settled.wait(left_s):
            self._expire()
        self._raise_if_expired()
        return self.__wrapped__.get(None)

    async def get_async(self) -> Any:
        return await self._read(self.__wrapped__.get_async)

    async def __anext__(self) -> Any:
        return await self._read(self.__wrapped__.__anext__)

    def __next__(self) -> Any:
        self._raise_if_expired()
        try:
            return self.__wrapped__.__next__()
        except (RayError, RequestCancelledError, StopIteration):
            self._raise_if_expired()
            raise

    async def _read(self, read: Callable[[], Awaitable[Any]]) -> Any:
        """It does not wait for the cancellation to work, as the replica may be stuck."""
        self._raise_if_expired()
        reading = asyncio.ensure_future(read())
        try:
            await asyncio.wait([reading], timeout=max(0.0, self._self_cutoff - _clock.now()))
            if not reading.done():
                self._expire()
            if self._self_has_expired and reading.done() and not reading.cancelled():
                reading.exception()  # So that asyncio does not log it as unseen.
            self._raise_if_expired()
            return await reading
        finally:
            reading.cancel()

    def _expire(self) -> None:
        if not self._self_settled.is_set():
            self._self_has_expired = True
            self._self_settled.set()
            self.__wrapped__.cancel()

    def _raise_if_expired(self) -> None:
        if self._self_has_expired:
            raise TimeoutError(OUT_OF_TIME) from None
