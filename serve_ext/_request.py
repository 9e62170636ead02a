"""The public way to set and read a request's budget and priority.

FROZEN: users' pickled classes name `request` and `time_left` in this module.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Literal

from serve_ext._admission import scope
from serve_ext._admission.policy.terms import PRIORITIES


def request(
    *, priority: Literal["high", "normal", "low"] | None = None, timeout_s: float | None = None
) -> AbstractContextManager[None]:
    """Set the priority and the budget of the calls made inside a `with` block.

    Args:
        priority: Replaces the priority of the request that is being served.
        timeout_s: Counted from the start of the block. A call that is still unanswered by then is
            cancelled and raises `TimeoutError`. It never extends the budget that is in force.
    """
    if priority is not None and priority not in PRIORITIES:
        raise ValueError(f"priority is {priority!r}. Use 'high', 'normal' or 'low'.")
    if timeout_s is not None:
        remedy = f"timeout_s is {timeout_s!r}. Use a number of seconds above 0, or None."
        if isinstance(timeout_s, bool) or not isinstance(timeout_s, Real):
            raise TypeError(remedy)
        if not float(timeout_s) > 0:
            raise ValueError(remedy)
    return _asking(None if priority is None else PRIORITIES.index(priority), timeout_s)


@contextmanager
def _asking(priority: int | None, timeout_s: float | None) -> Iterator[None]:
    outer = scope.current.get()
    scope.current.set(scope.Asked(outer, priority, timeout_s))
    try:
        yield
    finally:
        # Not `reset`, which raises when a generator is closed from another context.
        scope.current.set(outer)


def time_left() -> float | None:
    """The seconds that remain of the current request's budget, or None if it has no budget."""
    deadline = scope.terms().deadline
    return None if deadline == math.inf else max(0.0, deadline - scope.clock())
