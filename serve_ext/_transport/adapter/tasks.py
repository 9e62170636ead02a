"""Adds the Ray tasks and actor calls that a bundled request makes to its family."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

import ray

from serve_ext._transport.family import Family
from serve_ext.extension import contained

_SWEEP_EVERY_S = 0.05


class Tasks:
    """Ray cancels a task only by a live reference, which also keeps the task's result in memory.

    So each is let go as soon as its task is seen to have ended.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: dict[Any, tuple[Family, Callable[[], None]]] = {}
        self._is_sweeping = False

    def adopt(self, parent: Family, submitted: Any) -> None:
        first = submitted[0] if isinstance(submitted, list) and submitted else submitted
        if isinstance(first, ray.ObjectRefGenerator):
            first = first.completed()
        if isinstance(first, ray.ObjectRef):
            parent.adopt(cancel := partial(_cancel, first))
            self._watched[first] = parent, cancel
            if not self._is_sweeping:
                self._loop.call_soon_threadsafe(self._sweep_soon, context=Context())

    def _sweep_soon(self) -> None:
        if self._watched and not self._is_sweeping:
            self._is_sweeping = True
            self._loop.call_later(_SWEEP_EVERY_S, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping, watched = False, self._watched.copy()
        with contained("looking for a request's finished tasks"):
            ended = set(
                ray.wait([*watched], num_returns=len(watched), timeout=0, fetch_local=False)[0]
            )
            for reference, (parent, cancel) in watched.items():
                if reference in ended or cancel not in parent.children:
                    parent.release(cancel)
                    del self._watched[reference]
        self._sweep_soon()


def _cancel(reference: Any) -> None:
    with contained("cancelling a request's task"):
        ray.cancel(reference)
