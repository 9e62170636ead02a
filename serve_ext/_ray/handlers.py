"""A request's steps on the event loop of the user's code: its start, its budget and its waits."""

import asyncio
import inspect
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import wrapt
from ray.exceptions import RayActorError, RayTaskError
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_ext._batching.exclusion import EXCLUSION
from serve_ext._core.request import OUT_OF_TIME, current
from serve_ext._core.timeline import DOWNSTREAM
from serve_ext._hooks import argument, with_argument
from serve_ext._log import contained
from serve_ext._ray import features, results
from serve_ext._ray.lists import serving
from serve_ext._ray.this_replica import here
from serve_ext._ray.timeouts import is_out_of_time, within
from serve_ext._replica.payloads import bytes_of
from serve_ext._replica.served import being_served
from serve_ext._replica.traffic import spending
from serve_ext._replica.window import Window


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
    """Such an app answers for its own exceptions, so Ray never sees that a budget ran out."""
    with contained("adding a middleware for budgets"):
        apps = [served.app] if "admission" in here.profile.features else []
        while apps:
            if isinstance(app := apps.pop(), Starlette):
                apps += [route.app for route in app.routes if isinstance(route, Mount)]
                if app.middleware_stack is None:
                    app.add_middleware(_TooLate)
    return wrapped(*args, **kwargs)


class _TooLate:
    """Answers 408 for a budget's error that the app's own handlers and middleware have let out."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = scope["type"] != "http"

        def noting(message: Message) -> Any:
            nonlocal has_answered
            has_answered = True
            return send(message)

        try:
            await self.app(scope, receive, noting)
        except TimeoutError as error:
            if has_answered or not is_out_of_time(error):
                raise
            await _too_late()(scope, receive, send)


# Ray has one function for each kind of handler. The first argument of each is its `self`.


def call(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return _admitted(partial(wrapped, *args, **kwargs))


def call_http(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (window := here.window):
        return wrapped(*args, **kwargs)
    weighed = _WeighedReceive(argument(args, kwargs, 3, "receive"), window)
    args, kwargs = with_argument(args, kwargs, 3, "receive", weighed)
    return _admitted(partial(wrapped, *args, **kwargs))


def call_stream(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    request = being_served()
    if request and request.listed:
        return serving.serve(request, args[1], args[2][0], kwargs.get("enqueue"))
    keep = results.keeper.get()
    if not (keep or (request and request.admitted)):
        return wrapped(*args, **kwargs)
    if enqueue := kwargs.get("enqueue"):
        if keep:
            kwargs = {**kwargs, "enqueue": lambda chunk: enqueue(results.kept(keep, chunk))}
        return _admitted(partial(wrapped, *args, **kwargs))

    async def on_this_loop() -> Any:
        chunks = await wrapped(*args, **kwargs)
        if request and request.admitted and (window := here.window):
            chunks = window.handler_loop().relay(request, request.admitted, chunks)
        return results.all_kept(keep, chunks) if keep else chunks

    return on_this_loop()


def call_reconfigure(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    work = wrapped(*args, **kwargs)
    if features.BATCH_QUEUE not in here.profile.features:
        return work
    # Ray runs a plain `def` on a thread.
    is_async = inspect.iscoroutinefunction(getattr(args[0].user_callable, "reconfigure", None))
    return (EXCLUSION.alone if is_async else EXCLUSION.alone_throughout)(work)


def _admitted(start: Callable[[], Any]) -> Any:
    if (window := here.window) and (request := being_served()) and (admitted := request.admitted):

        async def on_this_loop() -> Any:
            return await window.handler_loop().call(request, admitted, start)

        return on_this_loop()
    return start()


class _WeighedReceive(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """ASGI's `receive`. It weighs the bytes that arrive, as a header can claim anything."""

    def __init__(self, receive: Any, window: Window) -> None:
        super().__init__(receive)
        self._self_window, self._self_bytes = window, 0

    async def __call__(self) -> Any:
        message = await self.__wrapped__()
        if message["type"] == "http.request":
            self._self_bytes += len(message.get("body", b""))
            if not message.get("more_body"):
                with contained("weighing a body"):
                    self._self_window.weigh(self._self_bytes)
        return message


# A request waits for another deployment.


def call_handle(wrapped: Any, handle: Any, args: Any, kwargs: Any) -> Any:
    weigh_arguments(handle, args, kwargs)
    return wrapped(*args, **kwargs)


def weigh_arguments(handle: Any, args: Any, kwargs: Any) -> None:
    """If this deployment was sized for that one, the arguments are on their way to a batch."""
    if (window := here.window) and handle.deployment_name in window.followed:
        with contained("weighing a call's arguments"):
            window.weigh(sum(map(bytes_of, (*args, *kwargs.values()))), is_an_argument=True)


def _is_noted() -> bool:
    return bool((request := being_served()) and (request.timeline or request.admitted))


@contextmanager
def waiting_downstream() -> Iterator[None]:
    try:
        with spending(DOWNSTREAM):
            yield
    except (RayTaskError, RayActorError):
        if (request := being_served()) and request.admitted:
            request.admitted.has_failed_elsewhere = True
        raise


def await_response(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    def noted() -> Generator[Any, Any, Any]:
        with waiting_downstream():
            return (yield from wrapped(*args, **kwargs))

    return noted() if _is_noted() else wrapped(*args, **kwargs)


def read_response(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def noted() -> Any:
        with waiting_downstream():
            return await wrapped(*args, **kwargs)

    return noted() if _is_noted() else wrapped(*args, **kwargs)


def block_on_response(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    with spending(DOWNSTREAM):
        return wrapped(*args, **kwargs)
