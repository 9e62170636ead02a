"""A request's steps on the event loop of the user's code: its permit, and the copy of its result.

A result may be a view of a buffer that a batched function reuses. Ray serialises results one by
one, on another thread, so with a large batch the last of them would be read too late.
"""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from functools import partial
from http import HTTPStatus
from typing import Any

import wrapt
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from serve_ext._core.request import OUT_OF_TIME, Request, current
from serve_ext._core.timeline import DOWNSTREAM
from serve_ext._hooks import argument, with_argument
from serve_ext._log import contained
from serve_ext._ray.bundles import codec
from serve_ext._ray.this_replica import here
from serve_ext._ray.timeouts import is_out_of_time, within
from serve_ext._replica import permits
from serve_ext._replica.gate import Gate
from serve_ext._replica.traffic import spending

Keeper = Callable[[Any], Any]
# On a deployment's response.
_IS_SIZED_FOR = "_serve_ext_is_sized_for"


def keeper(rays: Any, meta: Any, request: Request) -> Keeper | None:
    """How this request's results are copied."""
    # An HTTP response is bytes before it leaves the handler's task.
    if meta.is_http_request or "batching" not in here.profile.features:
        return None
    if meta._by_reference and not meta.is_grpc_request:
        return request.keep or codec.seal
    # So is one for gRPC, unless it must first cross to another thread.
    return copy.deepcopy if rays._user_callable_wrapper._run_user_code_in_separate_thread else None


def enforce_timeout(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """The deployment's own, for a caller without the plugin. Still on Ray's loop."""
    if here.profile.features and (request := current.get()) and request.terms.cutoff < math.inf:
        work = partial(wrapped, *args, **kwargs)
        return asyncio.ensure_future(within(request.terms.cutoff, work))
    return wrapped(*args, **kwargs)


def answer_error(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Ray's HTTP response to a handler's exception."""
    if "admission" in here.profile.features and is_out_of_time(argument(args, kwargs, 0, "exc")):
        return _too_late()
    return wrapped(*args, **kwargs)


def _too_late() -> PlainTextResponse:
    return PlainTextResponse(OUT_OF_TIME, HTTPStatus.REQUEST_TIMEOUT)


def start_asgi_app(wrapped: Any, served: Any, args: Any, kwargs: Any) -> Any:
    """Such an app answers for its own exceptions, unless it has a handler for them."""

    async def answer(_: object, error: Exception) -> PlainTextResponse:
        if not is_out_of_time(error):
            raise error
        return _too_late()

    with contained("adding a handler for budgets"):
        apps = [served.app] if "admission" in here.profile.features else []
        while apps:
            if isinstance(app := apps.pop(), Starlette):
                apps += [route.app for route in app.routes if isinstance(route, Mount)]
                if app.exception_handlers.keys().isdisjoint((TimeoutError, OSError)):
                    app.add_exception_handler(TimeoutError, answer)
    return wrapped(*args, **kwargs)


# Ray has one function for each kind of handler. The first argument of each is its `self`.


def call(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return _with_permit(partial(wrapped, *args, **kwargs))


def call_http(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (gate := here.gate):
        return wrapped(*args, **kwargs)
    weighed = _WeighedReceive(argument(args, kwargs, 3, "receive"), gate)
    args, kwargs = with_argument(args, kwargs, 3, "receive", weighed)
    # A WebSocket would come back from a batch only to hold its permit while it idles.
    may_park = argument(args, kwargs, 2, "scope")["type"] == "http"
    return _with_permit(partial(wrapped, *args, **kwargs), may_park)


def call_stream(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    request = current.get()
    if not (request and (request.keep or request.place)):
        return wrapped(*args, **kwargs)
    keep = request.keep
    if enqueue := kwargs.get("enqueue"):
        if keep:
            kwargs = {**kwargs, "enqueue": lambda chunk: enqueue(_kept(keep, chunk))}
        return _with_permit(partial(wrapped, *args, **kwargs))

    async def on_this_loop(request: Request) -> Any:
        chunks = await wrapped(*args, **kwargs)
        if request.place and here.gate:
            chunks = here.gate.permits_here().relay(request, chunks)
        return _all_kept(keep, chunks) if keep else chunks

    return on_this_loop(request)


def keep_result(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """In the very step in which the handler returns."""
    request, call = current.get(), wrapped(*args, **kwargs)
    return _keeping(request.keep, call) if request and request.keep else call


async def _keeping(keep: Keeper, call: Any) -> Any:
    result, *rest = await call
    return _kept(keep, result), *rest


def _with_permit(start: Callable[[], Any], may_park: bool = True) -> Any:
    async def run(gate: Gate, request: Request) -> Any:
        return await gate.permits_here().call(request, start, may_park)

    gate, request = here.gate, current.get()
    return run(gate, request) if gate and request and request.place else start()


def _kept(keep: Keeper, value: Any) -> Any:
    try:
        return keep(value)
    except Exception:
        return value  # If it cannot be sent either, Ray says why.


async def _all_kept(keep: Keeper, chunks: Any) -> AsyncIterator[Any]:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield _kept(keep, chunk)


class _WeighedReceive(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """ASGI's `receive`. It weighs the bytes that arrive, as a header can claim anything."""

    def __init__(self, receive: Any, gate: Gate) -> None:
        super().__init__(receive)
        self._self_gate, self._self_bytes = gate, 0

    async def __call__(self) -> Any:
        message = await self.__wrapped__()
        if message["type"] == "http.request":
            self._self_bytes += len(message.get("body", b""))
            if not message.get("more_body"):
                with contained("weighing a body"):
                    self._self_gate.weigh(self._self_bytes)
        return message


# A request waits for another deployment. If this one was sized for that, it gives its permit back.


def call_handle(wrapped: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    response = wrapped(*args, **kwargs)
    gate = here.gate and here.gate_for(handle.deployment_id)
    if gate and handle.deployment_name in gate.followed:
        vars(response)[_IS_SIZED_FOR] = True
    return response


def _is_noted(response: Any) -> bool:
    return _IS_SIZED_FOR in vars(response) or bool((request := current.get()) and request.timeline)


@contextmanager
def waiting_for(response: Any) -> Iterator[None]:
    parked = permits.downstream() if _IS_SIZED_FOR in vars(response) else nullcontext()
    with parked, spending(DOWNSTREAM):
        yield


def await_response(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    def noted() -> Generator[Any, Any, Any]:
        with waiting_for(response):
            return (yield from wrapped(*args, **kwargs))

    return noted() if _is_noted(response) else wrapped(*args, **kwargs)


def read_response(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    async def noted() -> Any:
        with waiting_for(response):
            return await wrapped(*args, **kwargs)

    return noted() if _is_noted(response) else wrapped(*args, **kwargs)


def block_on_response(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with spending(DOWNSTREAM):
        return wrapped(*args, **kwargs)
