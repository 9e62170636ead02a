"""Waiting calls that may share a batch."""

import asyncio
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from serve_ext._batching.arguments import Layout
from serve_ext._batching.call import Call


class Bucket:
    """Waiting calls with the same instance, parameter names and key."""

    def __init__(
        self,
        key: Hashable,
        instance: Any,
        layout: Layout,
        on_leave: Callable[["Bucket", Call], None],
    ) -> None:
        self.key = key
        self.instance = instance
        self.layout = layout
        # Oldest first. The key is the future's id, since a reference to the future would keep us
        # from noticing that a stream's consumer has dropped it.
        self.calls: dict[int, Call] = {}
        self._on_leave = on_leave

    def watch(self) -> None:
        """Listen for new calls' cancellation. Calls that go at once skip this."""
        for call in reversed(self.calls.values()):
            if hasattr(call, "watched"):
                break
            call.watched = True
            call.future.add_done_callback(self._leave)

    def take(self, calls: list[Call], skips_unread: bool) -> bool:
        """Remove a planned batch. If some of its callers have gone, remove only those: False."""
        gone = [id(call.future) for call in calls if call.future.done()]
        if skips_unread and not gone:
            keys = [id(call.future) for call in calls]
            gone = [key for key in keys if _dropped_unread(self.calls[key])]
        for key in gone:
            self._on_leave(self, self.calls.pop(key))
        if gone:
            return False
        if len(calls) == len(self.calls):
            self.calls.clear()
        else:
            for call in calls:
                del self.calls[id(call.future)]
        return True

    def _leave(self, future: asyncio.Future[Any]) -> None:
        if call := self.calls.pop(id(future), None):
            self._on_leave(self, call)


def _dropped_unread(call: Call) -> bool:
    """Whether a queued stream's consumer is gone: if so, its future dies once we let go of it."""
    reference = weakref.ref(call.future)
    del call.future
    future = reference()
    if future is not None:
        call.future = future
    return future is None
