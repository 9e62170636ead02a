"""Copies what a request returns before the next batch can overwrite it.

A result may be a view of a buffer that the handler reuses. Ray serialises results one by one, on
another thread, so with a large batch the last of them would be read too late.
"""

import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from serve_ext._context import of_a_request
from serve_ext._sizing.adapter.replica import replica
from serve_ext._transport.adapter import codec
from serve_ext.extension import Hook, Target, contained

Keeper = Callable[[Any], Any]
_keeper: ContextVar[Keeper | None] = of_a_request(ContextVar("keeper", default=None))


def _choosing(for_rays_serialiser: Keeper) -> Any:
    def keeper(instance: Any, meta: Any) -> Keeper | None:
        # An HTTP response is bytes before it leaves the handler's task.
        if meta.is_http_request or not replica.wants_us():
            return None
        if meta._by_reference and not meta.is_grpc_request:
            return for_rays_serialiser
        # So is one for gRPC, unless it must first cross to another thread.
        crosses = instance._user_callable_wrapper._run_user_code_in_separate_thread
        return copy.deepcopy if crosses else None

    def choose(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if replica.holders:
            with contained("choosing how to keep a result"):
                _keeper.set(keeper(instance, args[0]))
        return wrapped(*args, **kwargs)

    return choose


def _kept(keep: Keeper, value: Any) -> Any:
    try:
        return keep(value)
    except Exception:
        return value  # If it cannot be sent either, Ray says why.


def _call(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """On the handler's own loop, in the step in which it returns."""

    async def call(keep: Keeper) -> Any:
        result, *rest = await wrapped(*args, **kwargs)
        return _kept(keep, result), *rest

    keep = _keeper.get()
    return call(keep) if keep else wrapped(*args, **kwargs)


def _stream(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def kept(keep: Keeper, chunks: Any) -> AsyncIterator[Any]:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield _kept(keep, chunk)

    async def on_this_loop(keep: Keeper) -> Any:
        return kept(keep, await wrapped(*args, **kwargs))

    if not (keep := _keeper.get()):
        return wrapped(*args, **kwargs)
    if not (enqueue := kwargs.get("enqueue")):
        return on_this_loop(keep)
    return wrapped(*args, **{**kwargs, "enqueue": lambda chunk: enqueue(_kept(keep, chunk))})


_REPLICA = "ray.serve._private.replica"
HOOKS = (
    Hook(Target(_REPLICA, "Replica.handle_request_with_rejection"), _choosing(codec.seal)),
    Hook(Target(_REPLICA, "Replica.handle_request_streaming"), _choosing(codec.seal)),
    # Java calls this one, and could not open what is sealed.
    Hook(Target(_REPLICA, "Replica.handle_request"), _choosing(copy.deepcopy)),
    Hook(Target(_REPLICA, "UserCallableWrapper._call_func_or_gen"), _call),
    Hook(Target(_REPLICA, "UserCallableWrapper._call_user_generator", ("enqueue",)), _stream),
)
NEEDS = (
    *codec.NEEDS,
    Target(_REPLICA, "UserCallableWrapper", fields=("_run_user_code_in_separate_thread",)),
)
