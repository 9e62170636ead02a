"""Measures how long an `async def` handler keeps its event loop from doing anything else."""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

# Below this, a step may only have waited for the GIL or for a CPU.
_NOTICEABLE_S = 0.02


class LoopStopwatch:
    """Times each step of a handler, from one `await` that suspends it to the next."""

    def __init__(self, clock: Callable[[], float], report: Callable[[float | None], None]) -> None:
        self._clock = clock
        # Gets the time blocked, or None when the handler has stopped blocking.
        self._report = report
        self._blocked_before = False

    @types.coroutine
    def timed(self, work: Awaitable[Any]) -> Generator[Any, Any, Any]:
        clock, steps, long_steps = self._clock, work.__await__(), []
        began_at, thrown = clock(), None
        try:
            while True:
                resumed_at = clock()
                try:
                    awaited = steps.send(None) if thrown is None else steps.throw(thrown)
                finally:
                    if (step_s := clock() - resumed_at) >= _NOTICEABLE_S:
                        long_steps.append(step_s)
                try:
                    thrown = None
                    yield awaited
                except BaseException as error:
                    thrown = error
        except StopIteration as end:
            self._judge(long_steps, clock() - began_at)
            return end.value

    def _judge(self, long_steps: list[float], run_s: float) -> None:
        """Twice in a row, as a first run may load the model, and any run may meet the collector."""
        blocked = sum(long_steps) > run_s / 2
        if blocked == self._blocked_before:
            self._report(max(long_steps) if blocked else None)
        self._blocked_before = blocked
