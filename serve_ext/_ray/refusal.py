"""Ends a request that waits in one of Ray's routers with an error."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

# On a pending request: the error that it ends with.
_ERROR = "_serve_ext_displaced"


def refuse(request: Any, error: Exception) -> None:
    vars(request)[_ERROR] = error
    # Ray tidies up after a request only if it was cancelled.
    request.future.cancel()


def is_refused(request: Any) -> bool:
    return _ERROR in vars(request)


async def unless_refused(request: Any, choose: Callable[[], Awaitable[Any]]) -> Any:
    try:
        if not is_refused(request):
            return await choose()
    except asyncio.CancelledError:
        if not is_refused(request):
            raise
    raise vars(request).pop(_ERROR)
