"""Reads how a request ended from Ray's result of it, whatever its protocol and transport."""

import asyncio
import pickle
import reprlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import ray
from grpc import StatusCode
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError, TaskCancelledError
from ray.experimental import get_local_object_locations
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError, gRPCStatusError
from starlette.requests import ClientDisconnect

from serve_ext import _clock
from serve_ext._log import contained
from serve_ext._ray.bundles.result import BundledResult, value_of
from serve_ext._ray.metadata import request_of
from serve_ext._ray.timeouts import REFUSAL, is_out_of_time
from serve_ext._routing.ejection import CANCELLED, EXCUSED, SERVED, Outcome
from serve_ext._transport import wire

# Those that gRPC maps to HTTP's 500s, less the two that a replica's health does not decide.
_SERVER_CODES = (
    StatusCode.UNKNOWN,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
)
_EXCUSES = (BackPressureError, DeploymentUnavailableError, ClientDisconnect)
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
# On a result that `_observed` has given another class.
_OBSERVER, _UNREAD = "_serve_ext_observer", "_serve_ext_unread"


def of_error(error: BaseException, meta: Any, actor_id: Any) -> Outcome:
    cause: Any = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, asyncio.CancelledError | TaskCancelledError):
        return CANCELLED
    # The handler may have raised one about another actor.
    is_of_an_actor = isinstance(error, RayActorError) and cause is error
    if is_of_an_actor and cause.actor_id in (None, actor_id.hex()):
        return Outcome("lost")
    if isinstance(cause, gRPCStatusError):
        if cause.grpc_code not in _SERVER_CODES:
            return EXCUSED
        cause = cause.original_exception
    is_late = is_out_of_time(cause)
    status = getattr(cause, "status_code", None)
    if isinstance(cause, _EXCUSES) or is_late or (type(status) is int and 400 <= status < 500):
        return EXCUSED
    return _failure(meta, brief(cause))


def brief(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    text = cause.args[0] if len(cause.args) == 1 else cause.args
    return f"{type(cause).__name__}: {_brief.repr(text)}"


def of_value(value: Any, meta: Any) -> Outcome:
    """`value`: the result, or a stream's first chunk."""
    if meta.is_grpc_request and (code := value[0].code()) not in (None, StatusCode.OK):
        said = f"gRPC {code.name}: {_brief.repr(value[0].details())}"
        return _failure(meta, said) if code in _SERVER_CODES else EXCUSED
    # No page of an error is that long, and opening it would copy it.
    if meta.is_http_request and type(value) is bytes and len(value) <= wire.LARGEST_PAYLOAD:
        messages = pickle.loads(value)
        if (status := messages[0].get("status", 0)) >= 400:
            body = b"".join(each.get("body", b"") for each in messages)
            if status < 500 or REFUSAL.encode() in body:
                return EXCUSED
            return _failure(meta, f"HTTP {status}: {_brief.repr(body.decode(errors='replace'))}")
    return SERVED


def _failure(meta: Any, error: str) -> Outcome:
    is_late = _clock.now() >= request_of(meta).terms.deadline
    return EXCUSED if is_late else Outcome("failed", error)


# For ejection: the outcome of the whole request, at no cost to its caller.


def observe(result: Any, meta: Any, actor_id: Any, tell: Callable[[Outcome], None]) -> None:
    """`tell` may be called more than once, and in any thread."""
    observer, is_bundled = _Observer(meta, actor_id, tell), isinstance(result, BundledResult)
    if is_bundled and not (meta.is_http_request or meta.is_grpc_request):
        result.add_done_callback(observer.ended)
    else:
        vars(_observed(result))[_OBSERVER] = observer


class _Observer:
    """A bundle says how a request has ended. Otherwise that is seen as its caller reads it."""

    def __init__(self, meta: Any, actor_id: Any, tell: Callable[[Outcome], None]) -> None:
        self._meta, self._actor_id, self._tell = meta, actor_id, tell
        self._loop, self._is_first = asyncio.get_running_loop(), True
        self.is_being_read = False

    def ended(self, error: BaseException | None) -> None:
        self.raised(error or StopIteration())

    def passed_on(self, result: Any, reference: Any) -> None:
        """Its caller has taken a reference, and may never open it."""

        def look() -> None:
            with contained("looking at a result that was passed on"):
                self.ended(_error_in(reference))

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
                elif not meta._by_reference and (watched := request_of(meta).watched):
                    # Ray never reports the end of such a stream if it is left early.
                    watched.ended_at = min(watched.ended_at, _clock.now())
        return value


def _observed(result: Any) -> Any:
    """By its class, as a wrapper on the instance would keep it alive until the next collection."""
    if not hasattr(result, _OBSERVER):
        result.__class__ = _observing(result.__class__)
    return result


@cache
def _observing(kind: Any) -> Any:
    def reading(read: Any) -> Any:
        async def method(self: Any) -> Any:
            if _UNREAD in vars(self):
                return _put_back(self, StopAsyncIteration)
            try:
                return _seen(_begun(self), await read(self))
            except Exception as error:
                _raised(self, error)
                raise

        return method

    def blocking(read: Any) -> Any:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _UNREAD in vars(self):
                return _put_back(self, StopIteration)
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


def _error_in(reference: Any) -> BaseException | None:
    """That of a call which has ended. A value is neither fetched nor opened."""
    worker = ray._private.worker.global_worker
    # An error is small enough to have come along, and so is on no node's store.
    if get_local_object_locations([reference]).get(reference, {}).get("node_ids"):
        return None
    try:
        ((_, kind, *_),) = stored = worker.core_worker.get_objects([reference], 0)
    except GetTimeoutError:
        return None
    # Ray marks an error with its type's number.
    is_an_error = kind and kind.split(b",")[0].isdigit()
    return worker.deserialize_objects(stored, [reference])[0] if is_an_error else None


def _raised(result: Any, error: BaseException) -> None:
    if observer := getattr(result, _OBSERVER):
        observer.raised(error)


def _put_back(result: Any, end: type[Exception]) -> Any:
    value, error = vars(result).pop(_UNREAD)
    if error:
        raise end if isinstance(error, StopAsyncIteration) else error
    return value


# For retries: the outcome so far, while the caller has yet to see anything.


async def first(result: Any, meta: Any, actor_id: Any) -> Outcome:
    """Waits for the result, or for a stream's first chunk. The caller can still read it."""
    # In a task of its own, or a handler's `CancelledError` would be taken for this one's.
    reading = asyncio.ensure_future((_peek if meta._by_reference else _read_ahead)(result, meta))
    try:
        await asyncio.wait([reading])
    except asyncio.CancelledError:
        reading.cancel()
        raise
    if reading.cancelled():
        return CANCELLED
    if isinstance(error := reading.exception(), StopAsyncIteration):
        return SERVED
    with contained("reading an attempt's outcome"):
        return of_error(error, meta, actor_id) if error else of_value(reading.result(), meta)
    return SERVED


async def _read_ahead(result: Any, meta: Any) -> Any:
    try:
        value = await (result.__anext__() if meta.is_streaming else result.get_async())
    except (Exception, asyncio.CancelledError) as error:
        # A unary call raises its error again, in the form that suits its reader.
        if meta.is_streaming:
            vars(_observed(result))[_UNREAD] = None, error
        raise
    vars(_observed(result))[_UNREAD] = value, None
    return value


async def _peek(result: Any, meta: Any) -> Any:
    """It takes nothing, as the caller may ask for references. A handle's value is not opened."""
    is_proxied = meta.is_http_request or meta.is_grpc_request
    if isinstance(result, BundledResult):
        await (reply := result.reply).until(reply.is_readable)
        if reply.values:
            packed = reply.values[0]
            return await value_of(packed) if is_proxied else None
        if reply.successor:
            raise StopAsyncIteration
    elif meta.is_streaming:
        objects = result.to_object_ref_gen()
        upcoming, _ = objects.worker.core_worker.peek_object_ref_stream(objects.completed())
        try:
            return await upcoming
        except RayTaskError:
            raise
        except Exception:
            pass  # There is no chunk, and the end says why.
    elif is_proxied:
        return await result.get_async()
    elif hasattr(ray.ObjectRef, "_on_ready"):
        # The call itself ends later, if the next handler blocks the replica's loop.
        reference = await result.to_object_ref_async()
        await _told_by(reference._on_ready)
        raise _error_in(reference) or StopAsyncIteration
    if isinstance(outcome := await _told_by(result.add_done_callback), BaseException):
        raise outcome
    if meta.is_streaming or isinstance(result, BundledResult):
        raise StopAsyncIteration
    raise _error_in(await result.to_object_ref_async()) or StopAsyncIteration


async def _told_by(subscribe: Callable[[Callable[[Any], None]], object]) -> Any:
    loop, outcomes = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def ended(outcome: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

    subscribe(ended)
    return await outcomes.get()
