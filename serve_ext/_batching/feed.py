"""Feeds the items of one list to a batch queue, and collects their outcomes batch by batch."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from serve_ext._batching.call import Call
from serve_ext._batching.queue import BatchQueue


class Answers(NamedTuple):
    """The outcomes of some of a list's items, by their indexes."""

    results: dict[int, Any]
    errors: dict[int, BaseException]
    # Nobody waits for these any more.
    dropped: list[int]


class _Answer(asyncio.Future[Any]):
    """A call's future. It tells its feed at once, which saves a turn of the loop for each item."""

    feed: "Feed"
    index: int

    def set_result(self, result: Any) -> None:
        super().set_result(None)
        self.feed.answered(self.index, result)

    def set_exception(self, exception: type | BaseException) -> None:
        super().set_exception(exception)
        assert isinstance(exception, BaseException)
        self.feed.failed(self.index, exception)


class Feed:
    """One list in the replica that serves it. It is made and used on its queue's event loop."""

    def __init__(self, queue: BatchQueue, count: int, pack: Callable[[Any], Any]) -> None:
        """`pack` serialises a result. It runs before the next batch can overwrite that."""
        self.unanswered = count
        self._queue, self._pack = queue, pack
        self._calls: dict[int, Call] = {}
        self._answers = Answers({}, {}, [])
        self._woken: asyncio.Future[None] | None = None

    def future_for(self, index: int) -> asyncio.Future[Any]:
        future = _Answer(loop=self._queue.loop)
        future.feed, future.index = self, index
        return future

    def submit(self, calls: dict[int, Call]) -> None:
        """Queue the calls, whose futures are from `future_for`."""
        self._calls = calls
        self._queue.submit_all(list(calls.values()))

    def drop(self, indexes: Iterable[int]) -> None:
        """Cancel these items, unless they have been answered."""
        for index in indexes:
            if (call := self._calls.pop(index, None)) and call.future.cancel():
                self._queue.withdraw(call)
                self._answers.dropped.append(index)
                self._wake()

    def close(self) -> None:
        self.drop(list(self._calls))

    async def next_answers(self) -> Answers:
        """Waits for an outcome, and returns all that have come. A batch's come together."""
        if not any(self._answers):
            self._woken = self._queue.loop.create_future()
            await self._woken
        answers, self._answers = self._answers, Answers({}, {}, [])
        self.unanswered -= sum(map(len, answers))
        return answers

    def answered(self, index: int, result: Any) -> None:
        self._calls.pop(index, None)
        try:
            self._answers.results[index] = self._pack(result)
        except Exception as error:
            self._answers.errors[index] = error
        if self._woken:
            self._wake()

    def failed(self, index: int, error: BaseException) -> None:
        self._calls.pop(index, None)
        self._answers.errors[index] = error
        self._wake()

    def _wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken and not woken.done():
            woken.set_result(None)
