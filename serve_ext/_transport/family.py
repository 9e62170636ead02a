"""Cancels the calls that a request made, when that request is cancelled.

Ray does this by cancelling an actor task's children. A bundle is one task for many requests, so
each request keeps its own list.
"""

from collections.abc import Callable
from contextvars import ContextVar

# Nothing tells us when a plain Ray task ends, and a stream may go on making them for days.
_MOST_CHILDREN = 10_000


class Family:
    """The ways to cancel one request's unfinished calls."""

    def __init__(self, is_bundled: bool) -> None:
        # Otherwise Ray still cancels all its calls but the bundled ones.
        self.is_bundled = is_bundled
        self.is_cancelled = False
        self._children: dict[Callable[[], object], None] | None = {}

    def adopt(self, cancel: Callable[[], object]) -> None:
        if (children := self._children) is not None:
            children[cancel] = None
            if len(children) > _MOST_CHILDREN:
                self.release(next(iter(children)))

    def release(self, cancel: Callable[[], object]) -> None:
        if children := self._children:
            children.pop(cancel, None)

    def cancel(self) -> None:
        self.is_cancelled = True
        for cancel in list(self._children or ()):
            self.release(cancel)
            cancel()

    def close(self) -> None:
        """Tasks that outlive the request still have its context, and must not pile calls up."""
        self._children = None


current: ContextVar[Family | None] = ContextVar("family", default=None)
