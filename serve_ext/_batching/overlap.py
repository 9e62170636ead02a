"""Holds a finished batch's answers for a moment, while the next batch gets under way."""

import asyncio

from serve_ext._batching.call import Call, RunningBatch
from serve_ext._batching.executor import Results
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.policy.overlap import OverlapBackoff, head_start_s


class Overlap:
    """Decides when the next batch may start first, and delivers the answers that it held up."""

    def __init__(self, function: BatchedFunction, loop: asyncio.AbstractEventLoop) -> None:
        self._function = function
        self._loop = loop
        self._learner = OverlapBackoff()

    def is_worth_trying(self) -> bool:
        # To the deadlock check, a held answer would look like a wait for the next batch.
        return not self._function.is_nested and self._learner.may_try()

    def answer_soon(
        self, calls: list[Call], results: Results, run_s: float, next_batch: RunningBatch
    ) -> None:
        function, pause_s = self._function, head_start_s(run_s)
        held_at = function.clock()
        # A copy, as the handler may refill its list.
        results = tuple(results)

        def answer() -> None:
            function.executor.answer(calls, results)
            self._loop.call_later(pause_s, learn, function.clock() - held_at)

        def learn(held_s: float) -> None:
            self._learner.tried(held_s, run_s, overtaken=next_batch.task is None)

        self._loop.call_later(pause_s, answer)
