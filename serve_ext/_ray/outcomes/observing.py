"""Learns the outcome of a whole request for ejection, at no cost to its caller."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from serve_ext import _clock
from serve_ext._log import contained
from serve_ext._ray.bundles.result import BundledResult
from serve_ext._ray.metadata import routed
from serve_ext._ray.outcomes.kinds import error_in, of_error, of_value
from serve_ext._routing.ejection import SERVED, Outcome

# On a result that `_observed` has given another class.
_OBSERVER, _UNREAD = "_serve_ext_observer", "_serve_ext_unread"


def observe(result: Any, meta: Any, actor_id: Any, tell: Callable[[Outcome], None]) -> None:
    """Call `tell` with the request's outcome. It may be called more than once, in any thread."""
    observer, is_bundled = _Observer(meta, actor_id, tell), isinstance(result, BundledResult)
    if is_bundled and not (meta.is_http_request or meta.is_grpc_request):
        result.add_done_callback(observer.ended)
    else:
        vars(_observed(result))[_OBSERVER] = observer


class _Observer:
    """Learns one request's outcome: from its bundle, or else as its caller reads the result."""

    def __init__(self, meta: Any, actor_id: Any, tell: Callable[[Outcome], None]) -> None:
        self._meta, self._actor_id, self._tell = meta, actor_id, tell
        self._loop, self._is_first = asyncio.get_running_loop(), True
        self.is_being_read = False

    def ended(self, error: BaseException | None) -> None:
        self.raised(error or StopIteration())

    def passed_on(self, result: Any, reference: Any) -> None:
        """Look at the outcome now, as the caller has taken a reference that it may not open."""

        def look() -> None:
            with contained("looking at a result that was passed on"):
                self.ended(error_in(reference))

        def ended(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(look)

        if not self.is_being_read:
            self.is_being_read = True
            result.add_done_callback(ended)

    def raised(self, error: BaseException) -> None:
        with contained("reading a request's error"):
            is_the_end = isinstance(error, StopIteration | StopAsyncIteration)
            self._tell(SERVED if is_the_end else of_error(error, self._meta, self._actor_id))

    def read(self, value: Any) -> Any:
        if self._is_first:
            self._is_first, meta = False, self._meta
            with contained("reading a request's status"):
                if (outcome := of_value(value, meta)) is not SERVED or not meta.is_streaming:
                    self._tell(outcome)
                elif not meta._by_reference and (watched := routed(meta).watched):
                    # Ray never reports the end of such a stream if it is left early.
                    watched.ended_at = min(watched.ended_at, _clock.now())
        return value


def put_back(result: Any, value: Any, error: BaseException | None) -> None:
    """The next read of the result gives this value, or raises this error."""
    vars(_observed(result))[_UNREAD] = value, error


def _observed(result: Any) -> Any:
    """Give the result a class that reports its reads. A wrapper on it would keep it alive."""
    if not hasattr(result, _OBSERVER):
        result.__class__ = _observing(result.__class__)
    return result


@cache
def _observing(kind: Any) -> Any:
    def reading(read: Any) -> Any:
        async def method(self: Any) -> Any:
            if _UNREAD in vars(self):
                return _take_unread(self, StopAsyncIteration)
            try:
                return _seen(_begun(self), await read(self))
            except Exception as error:
                _raised(self, error)
                raise

        return method

    def blocking(read: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _UNREAD in vars(self):
                return _take_unread(self, StopIteration)
            try:
                return _seen(_begun(self), read(self, *args, **kwargs))
            except Exception as error:
                # The caller's own patience may have run out.
                if not isinstance(error, TimeoutError):
                    _raised(self, error)
                raise

        return method

    def to_object_ref(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _passed_on(self, kind.to_object_ref(self, *args, **kwargs))

    async def to_object_ref_async(self: Any) -> Any:
        return _passed_on(self, await kind.to_object_ref_async(self))

    methods: dict[str, Any] = {each.__name__: each for each in (to_object_ref, to_object_ref_async)}
    methods |= {name: reading(getattr(kind, name)) for name in ("get_async", "__anext__")}
    methods |= {name: blocking(getattr(kind, name)) for name in ("get", "__next__")}
    return type(kind)(kind.__name__, (kind,), {**methods, _OBSERVER: None})


def _begun(result: Any) -> Any:
    if observer := getattr(result, _OBSERVER):
        observer.is_being_read = True
    return observer


def _seen(observer: Any, value: Any) -> Any:
    return observer.read(value) if observer else value


def _passed_on(result: Any, reference: Any) -> Any:
    if observer := getattr(result, _OBSERVER):
        observer.passed_on(result, reference)
    return reference


def _raised(result: Any, error: BaseException) -> None:
    if observer := getattr(result, _OBSERVER):
        observer.raised(error)


def _take_unread(result: Any, end: type[Exception]) -> Any:
    value, error = vars(result).pop(_UNREAD)
    if error:
        raise end if isinstance(error, StopAsyncIteration) else error
    return value
