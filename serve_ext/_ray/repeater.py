"""Keeps a gauge in sight, as Ray stops exporting one that has not been set for a while."""

import weakref
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextvars import Context

from serve_ext import _log
from serve_ext._core.stats import EXPORTING, Record

_EVERY_S = 5.0


class Repeater:
    """Records a value, and does so again and again until it has a new one or its owner is gone."""

    def __init__(
        self, record: Record, running_loop: Callable[[], AbstractEventLoop | None]
    ) -> None:
        self.record, self.value, self._running_loop = record, 0.0, running_loop
        self._loop: AbstractEventLoop | None = None

    def __call__(self, value: float) -> None:
        self.value = value
        with _log.contained(EXPORTING):
            self.record(value)
        if not (self._loop and self._loop.is_running()) and (loop := self._running_loop()):
            self._loop = loop
            loop.call_later(_EVERY_S, _repeat, weakref.ref(self), loop, context=Context())


def _repeat(reference: "weakref.ref[Repeater]", loop: AbstractEventLoop) -> None:
    if repeater := reference():
        loop.call_later(_EVERY_S, _repeat, reference, loop)
        with _log.contained(EXPORTING):
            repeater.record(repeater.value)
