"""Delays the recording of metrics, so that no request has to wait for it."""

from asyncio import AbstractEventLoop
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from serve_ext import _log
from serve_ext._core.stats import EXPORTING, Record

# This many values are recorded at once, in case the loop with the timer is blocked.
_MOST_WAITING = 10_000


class Summed:
    """Records a counter, whose waiting values can be added up first."""

    def __init__(self, record: Record) -> None:
        self._record = record

    def __call__(self, value: float) -> None:
        self._record(value)


class Backlog:
    """Values that wait to be recorded, as Serve's own do, so that no request waits for that."""

    def __init__(
        self, interval_s: float, running_loop: Callable[[], AbstractEventLoop | None]
    ) -> None:
        self._interval_s, self._running_loop = interval_s, running_loop
        self._waiting: deque[tuple[Record, float]] = deque()
        # The loop whose timer will record them.
        self._loop: AbstractEventLoop | None = None

    def add(self, record: Record, value: float) -> None:
        """Have the value recorded soon. Any thread may call this."""
        self._waiting.append((record, value))
        if loop := self._loop:
            if not loop.is_running() or len(self._waiting) >= _MOST_WAITING:
                self._record_all()
        elif self._interval_s and (loop := self._running_loop()):
            self._loop = loop
            loop.call_later(self._interval_s, self._record_all, context=Context())
        else:
            self._record_all()

    def _record_all(self) -> None:
        self._loop, sums = None, defaultdict[Record, float](float)
        # Another thread may take the last value first.
        with suppress(IndexError):
            while True:
                record, value = self._waiting.popleft()
                if type(record) is Summed:
                    sums[record] += value
                    continue
                with _log.contained(EXPORTING):
                    record(value)
        for record, value in sums.items():
            with _log.contained(EXPORTING):
                record(value)
