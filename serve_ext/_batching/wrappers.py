"""What `serve_ext.batch` adds to `serve.batch`, all of which is pickled with the user's class.

That is its own settings, and wrappers with which Ray's queue serves the function rightly too. This
module and those that it imports are pickled by value, so a pickle names nothing private.
"""

import functools
import inspect
import math
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from numbers import Real
from typing import Any, NamedTuple

from serve_ext._batching.keys import call_apart, stream_apart
from serve_ext._batching.threads import of as threads_of

# A plain dict on Ray's holder of the function's settings. Earlier releases wrote the other two.
_STORED, _STORED_EARLIER = "_serve_ext_batch", ("_serve_ext_extras", "_serve_ext_later_extras")


class Extras(NamedTuple):
    """The settings that only `serve_ext.batch` takes."""

    length_fn: Callable[[Any], Any] | None = None
    isolate_errors: bool = False
    overlap: bool = False
    key_fn: Callable[..., Any] | None = None
    # The handler is a plain function or generator.
    blocks: bool = False
    sizes: tuple[int, ...] | None = None


def store(holder: Any, extras: Extras) -> None:
    vars(holder)[_STORED] = extras._asdict()


def stored(holder: Any) -> dict[str, Any] | None:
    """Returns the extra settings, or None under `@serve.batch`. Later releases may add keys."""
    found = [vars(holder)[name] for name in (*_STORED_EARLIER, _STORED) if name in vars(holder)]
    return {key: each[key] for each in found for key in each} if found else None


def check_setting(name: str, value: Any, as_stock: bool = False) -> None:
    """Ray's setters check nothing. So `as_stock` refuses only what would hang its queue."""
    is_time = name == "batch_wait_timeout_s"
    wanted = "a number of seconds, 0 or more" if is_time else "a whole number, 1 or more"
    message = f"{name} must be {wanted}, not {value!r}. The old value stays in force."
    if not isinstance(value, Real):
        raise TypeError(message)
    number = float(value)
    if as_stock:
        works = not math.isnan(number) if is_time else number != 0
    else:
        works = number >= 0 if is_time else number >= 1 and number.is_integer()
    if not works:
        raise ValueError(message)


def set_concurrency(holder: Any, new_max_concurrent_batches: int) -> None:
    check_setting("max_concurrent_batches", new_max_concurrent_batches)
    holder.max_concurrent_batches = int(new_max_concurrent_batches)


def on_threads(handler: Any, holder: Callable[[], Any], overlaps: bool) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(handler, *args, **kwargs)
        return await threads_of(holder()).call(work, holder().max_concurrent_batches)

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        count = holder().max_concurrent_batches
        relayed: Any = threads_of(holder()).iterate(handler(*args, **kwargs), count, overlaps)
        async with aclosing(relayed):
            async for chunk in relayed:
                yield chunk

    return functools.wraps(handler)(stream if inspect.isgeneratorfunction(handler) else call)


def by_key(handler: Any, key_fn: Callable[..., Any]) -> Any:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await call_apart(handler, key_fn, (args, kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        relayed: Any = stream_apart(handler, key_fn, (args, kwargs))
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
