"""Keeps calls with different keys apart when Ray's queue, which knows no keys, has mixed them.

This module is pickled by value with the user's class, so it imports only others that are.
"""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from serve_ext._batching.columns import Columns

# Positional and keyword. Stored pickles call `call_apart` and `stream_apart` with such a pair.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Failed(NamedTuple):
    """In place of a result: the error that this call's caller is to get."""

    error: Exception


def key_of(key_fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Hashable:
    key: Hashable = key_fn(*args, **kwargs)
    try:
        hash(key)
    except TypeError as error:
        raise TypeError(
            f"key_fn must return a hashable key, such as a number or a tuple: {error}."
        ) from None
    return key


class _Groups:
    """A mixed batch's calls by key, and the result of each."""

    def __init__(
        self, handler: Callable[..., Any], key_fn: Callable[..., Any], arguments: Arguments
    ):
        given = Columns(*arguments)
        self.results: list[Any] = [StopIteration] * given.rows
        by_key: dict[Hashable, list[int]] = {}
        for row in range(len(self.results)):
            try:
                key = key_of(key_fn, *given.each(itemgetter(row)))
                by_key.setdefault(key, []).append(row)
            except Exception as error:
                self.results[row] = Failed(error)
        self.runs: dict[tuple[int, ...], Callable[[], Any]] = {}
        for rows in by_key.values():
            columns, named = given.each(lambda column: [column[row] for row in rows])  # noqa: B023
            self.runs[tuple(rows)] = partial(handler, *given.receiver, *columns, **named)

    async def fill(self, rows: tuple[int, ...], step: Callable[[], Any]) -> bool:
        """Run one step for the calls in these rows. Returns False if they have ended."""
        try:
            results = await step()
            if len(results) != len(rows):
                raise ValueError(f"The handler gave {len(results)} results for {len(rows)} inputs.")
            for position, row in enumerate(rows):
                self.results[row] = results[position]
            return True
        except Exception as error:
            for row in rows:
                ended = isinstance(error, StopAsyncIteration)
                self.results[row] = StopIteration if ended else Failed(error)
            return False


async def call_apart(handler: Callable[..., Any], key_fn: Any, given: Arguments) -> list[Any]:
    groups = _Groups(handler, key_fn, given)
    for rows, run in groups.runs.items():
        await groups.fill(rows, run)
    return groups.results


async def stream_apart(
    handler: Callable[..., Any], key_fn: Any, given: Arguments
) -> AsyncIterator[list[Any]]:
    """Ray wants a chunk for every caller at each step, so the keys' streams advance together."""
    groups = _Groups(handler, key_fn, given)
    async with AsyncExitStack() as stack:
        streams = {
            rows: await stack.enter_async_context(aclosing(run()))
            for rows, run in groups.runs.items()
        }
        while True:
            for rows, stream in list(streams.items()):
                if not await groups.fill(rows, stream.__anext__):
                    del streams[rows]
            yield groups.results[:]
            if not streams:
                return
