"""Cancels the calls that a bundled request made, when its caller cancels that request.

Ray does this by cancelling an actor task's children. A bundle is one task for many requests, so
each request keeps its own list.
"""

from collections.abc import Callable
from contextvars import ContextVar

from serve_ext._context import of_a_request


class Family:
    """The ways to cancel one request's unfinished calls. Any thread may use it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        # Tasks that outlive the request still have its context, and must not pile calls up.
        self.adopts = True
        self.children: dict[Callable[[], object], None] = {}

    def adopt(self, cancel: Callable[[], object]) -> None:
        if self.adopts:
            self.children[cancel] = None

    def release(self, cancel: Callable[[], object]) -> None:
        self.children.pop(cancel, None)

    def cancel(self) -> None:
        """Calls that it makes from now on, as in a `finally`, run to their end."""
        self.is_cancelled, self.adopts = True, False
        for cancel in list(self.children):
            self.release(cancel)
            cancel()


current: ContextVar[Family | None] = of_a_request(ContextVar("family", default=None))
