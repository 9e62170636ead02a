"""What `serve_ext.batch` puts around a handler, so that Ray's own queue serves it rightly too.

These are closures, which are pickled by value with the user's class. So each names only frozen
names, and only those that its feature needs.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from serve_ext._batching import keys, threads


def on_threads(handler: Any, settings: Callable[[], Any]) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await threads.call(settings(), functools.partial(handler, *args, **kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        relayed: Any = threads.iterate(settings(), handler(*args, **kwargs))
        async with aclosing(relayed):
            async for chunk in relayed:
                yield chunk

    return functools.wraps(handler)(stream if inspect.isgeneratorfunction(handler) else call)


def by_key(handler: Any, key_fn: Callable[..., Any]) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await keys.call_apart(handler, key_fn, (args, kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        relayed: Any = keys.stream_apart(handler, key_fn, (args, kwargs))
        async with aclosing(relayed):
            async for chunk in relayed:
                yield chunk

    return functools.wraps(handler)(stream if inspect.isasyncgenfunction(handler) else call)


def raising(batched: Any, errors: tuple[type, ...]) -> Any:
    """Ray's queue would pass a call's error on as its result."""

    def checked(result: Any) -> Any:
        if isinstance(result, errors):
            raise result if isinstance(result, Exception) else result.error  # type: ignore[attr-defined]
        return result

    async def call(*args: Any, **kwargs: Any) -> Any:
        return checked(await batched(*args, **kwargs))

    async def relay(chunks: Any) -> AsyncIterator[Any]:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield checked(chunk)

    def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return relay(batched(*args, **kwargs))

    streams = inspect.isasyncgenfunction(batched.__wrapped__)
    wrapper: Any = functools.wraps(batched)(stream if streams else call)
    # Ray looks exactly one level down to recognise a method call.
    wrapper.__wrapped__ = batched.__wrapped__
    return wrapper
