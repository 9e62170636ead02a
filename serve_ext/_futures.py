"""Resolves a future that another thread may cancel at any moment.

When a replica's request is cancelled, Ray cancels the tasks of its unassigned handle calls from the
replica's thread, and not on the router's loop. So a future that such a task awaits may be done
just after `done()` has said that it is not.
"""

import asyncio
from typing import TypeVar

T = TypeVar("T")


def resolve(future: asyncio.Future[T], result: T) -> bool:
    """Returns False if the future was done already."""
    try:
        future.set_result(result)
    except asyncio.InvalidStateError:
        return False
    return True
