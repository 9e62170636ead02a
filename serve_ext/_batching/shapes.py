"""`sizes`: the handler of a compiled model sees batches of these sizes only.

Padding is added around the handler itself, so no queue knows of it, and Ray's own pads too. This
module is pickled by value with the user's class, so it imports only others that are.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, suppress
from copy import deepcopy
from numbers import Integral
from typing import Any

from starlette.requests import Request

from serve_ext._batching.columns import Columns


def checked(sizes: Any, max_batch_size: Any, has_size_fn: bool) -> tuple[int, ...]:
    """Validate the user's `sizes`, and return them in ascending order."""
    remedy = "Use a list of whole numbers, 1 or more, such as [1, 8, 32]."
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Iterable):
        raise TypeError(f"sizes is {sizes!r}. {remedy}")
    if not (given := list(sizes)):
        raise ValueError(f"sizes is empty. {remedy}")
    for size in given:
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"sizes has {size!r}. {remedy}")
        if int(size) < 1:
            raise ValueError(f"sizes has {size!r}. {remedy}")
    if has_size_fn:
        raise ValueError("sizes counts calls, and batch_size_fn does not. Use only one of them.")
    if isinstance(max_batch_size, int | float) and max(given) > max_batch_size:
        raise ValueError(
            f"sizes has {max(given)}, which is above max_batch_size={max_batch_size}. "
            "Leave max_batch_size out, and it is the largest size."
        )
    return tuple(sorted(set(map(int, given))))


def copies(value: Any, count: int) -> list[Any]:
    """A handler may change its items in place. What cannot be copied is shared."""
    # The copy of an HTTP request would wait for a body that never comes.
    if not isinstance(value, Request):
        with suppress(Exception):
            return [deepcopy(value) for _ in range(count)]
    return [value] * count


def holding(sizes: Sequence[int], count: float) -> int:
    """The smallest size that holds so many calls, or else the largest."""
    return next((size for size in sizes if size >= count), sizes[-1])


def first_part(sizes: Sequence[int], count: int, seconds: Callable[[int], float]) -> int:
    """How many of the calls to run now. The rest follow, if that is quicker than padding them."""

    def best(count: int) -> tuple[float, int]:
        whole = seconds(holding(sizes, count)), count
        if count in sizes or count < sizes[0]:
            return whole
        full = max(size for size in sizes if size < count)
        split = count // full * seconds(full) + (best(count % full)[0] if count % full else 0), full
        return split if split[0] < whole[0] else whole

    return best(count)[1]


class _Padding:
    """One batch's arguments, filled up with copies of its first call."""

    def __init__(self, sizes: Sequence[int], args: Any, kwargs: dict[str, Any]) -> None:
        given = Columns(args, kwargs)
        self._calls = given.rows
        self._size = holding(sizes, self._calls)
        if self._calls > self._size:
            raise ValueError(
                f"A batch of {self._calls} is larger than any of sizes={list(sizes)}. "
                f"Keep max_batch_size at {self._size} or below."
            )
        columns, self.kwargs = given.each(self._filled)
        self.args = (*given.receiver, *columns)

    async def read_shared_bodies(self) -> None:
        """A request keeps its body once that has been read, but allows only one first reader."""
        for column in (*self.args, *self.kwargs.values()) if self._calls < self._size else ():
            if type(column) is list and isinstance(column[0], Request):
                await column[0].body()

    def _filled(self, column: list[Any]) -> list[Any]:
        return [*column, *copies(column[0], self._size - self._calls)]

    def dropped_from(self, results: Any) -> Any:
        if self._calls == self._size or isinstance(results, Mapping | set | frozenset):
            return results
        if len(results) != self._size:
            raise ValueError(
                f"A batched function must preserve batch size, but it gave {len(results)} results "
                f"for {self._size} inputs. Its padding needs results too."
            )
        can_be_cut = isinstance(results, str | bytes) or hasattr(results, "shape")
        return (results if can_be_cut else list(results))[: self._calls]


def padded(handler: Any, sizes: Sequence[int]) -> Any:
    """A function of the same kind as the handler."""

    async def call(*args: Any, **kwargs: Any) -> Any:
        padding = _Padding(sizes, args, kwargs)
        await padding.read_shared_bodies()
        return padding.dropped_from(await handler(*padding.args, **padding.kwargs))

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        padding = _Padding(sizes, args, kwargs)
        await padding.read_shared_bodies()
        async with aclosing(handler(*padding.args, **padding.kwargs)) as chunks:
            async for chunk in chunks:
                yield padding.dropped_from(chunk)

    def blocking_call(*args: Any, **kwargs: Any) -> Any:
        padding = _Padding(sizes, args, kwargs)
        return padding.dropped_from(handler(*padding.args, **padding.kwargs))

    def blocking_stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        padding = _Padding(sizes, args, kwargs)
        with closing(handler(*padding.args, **padding.kwargs)) as chunks:
            yield from map(padding.dropped_from, chunks)

    kinds: dict[Callable[[Any], bool], Any] = {
        inspect.iscoroutinefunction: call,
        inspect.isasyncgenfunction: stream,
        inspect.isgeneratorfunction: blocking_stream,
    }
    wrapper = next((each for is_so, each in kinds.items() if is_so(handler)), blocking_call)
    return functools.wraps(handler)(wrapper)
