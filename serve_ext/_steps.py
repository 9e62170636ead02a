"""Runs a coroutine step by step. A step lasts from one suspension to the next."""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

T = TypeVar("T")


@types.coroutine
def stepwise(
    work: Awaitable[T],
    before: Callable[[], Awaitable[object] | None],
    after: Callable[[], object],
) -> Generator[Any, Any, T]:
    """Await `work`, with a call on each side of every step. `before` may give an awaitable."""
    steps, thrown = work if isinstance(work, Generator) else work.__await__(), None
    while True:
        try:
            if delay := before():
                yield from delay.__await__()
        except BaseException as error:
            thrown = error
        try:
            awaited = steps.send(None) if thrown is None else steps.throw(thrown)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            # An error that stayed here would keep its own traceback, and so this frame, alive.
            thrown = None
            after()
        try:
            yield awaited
        except BaseException as error:
            thrown = error


def timed(
    work: Awaitable[T], clock: Callable[[], float], on_step: Callable[[float, float], object]
) -> Awaitable[T]:
    """Await `work`, and tell `on_step` when each of its steps began and ended."""
    began_at = 0.0

    def begin() -> None:
        nonlocal began_at
        began_at = clock()

    return stepwise(work, begin, lambda: on_step(began_at, clock()))
