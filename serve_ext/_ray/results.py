"""Copies a request's results, in the very step in which its handler gives them.

A result may be a view of a buffer that a batched function reuses. Ray serialises results on another
thread, and nothing makes the next batch wait for that, however few the requests are.
"""

import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from serve_ext._ray import features
from serve_ext._ray.bundles import codec
from serve_ext._ray.this_replica import here

Keeper = Callable[[Any], Any]

# On the metadata of a request whose caller could not open a result that we had sealed.
_UNSEALED = "_serve_ext_unsealed"
# How the results of the request that is being served are copied. It is not on the request's record,
# as one that takes Ray's own path has none.
keeper: ContextVar[Keeper | None] = ContextVar("serve_ext_keeper", default=None)


def leave_unsealed(meta: Any) -> None:
    vars(meta)[_UNSEALED] = True


def keeper_for(ray_replica: Any, meta: Any) -> Keeper | None:
    # An HTTP response is bytes before it leaves the handler's task.
    if meta.is_http_request or features.BATCH_QUEUE not in here.profile.features:
        return None
    if meta._by_reference and not meta.is_grpc_request:
        return copy.deepcopy if _UNSEALED in vars(meta) else codec.seal
    # So is one for gRPC, unless it must first cross to another thread.
    has_own_thread = ray_replica._user_callable_wrapper._run_user_code_in_separate_thread
    return copy.deepcopy if has_own_thread else None


def keep_result(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    keep, call = keeper.get(), wrapped(*args, **kwargs)
    return _keeping(keep, call) if keep else call


async def _keeping(keep: Keeper, call: Any) -> Any:
    result, *rest = await call
    return kept(keep, result), *rest


def kept(keep: Keeper, value: Any) -> Any:
    try:
        return keep(value)
    except Exception:
        return value  # If it cannot be sent either, Ray says why.


async def all_kept(keep: Keeper, chunks: Any) -> AsyncIterator[Any]:
    async with aclosing(chunks):
        async for chunk in chunks:
            yield kept(keep, chunk)
