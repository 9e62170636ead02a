"""The two public decorators.

FROZEN: users' pickled classes name `batch`, `options` and `_set_concurrency` in this module.
"""

# As in `_types`.
# mypy: disable-error-code="overload-overlap"

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Hashable
from typing import Any, TypeVar, overload

from serve_ext import _wrappers
from serve_ext._batching import keys, stored_extras
from serve_ext._batching.policy import settings
from serve_ext._batching.policy.settings import Extras
from serve_ext._options import problems_of_a_part, refuse
from serve_ext._ray import stored_options
from serve_ext._sizing.adapter.discovery import holder_of
from serve_ext._types import (
    AdmissionSection,
    AutoscalingSection,
    BatchDecorator,
    Batched,
    BatchedMethod,
    BatchingSection,
    DeadlineSection,
    Function,
    Instance,
    Item,
    Later,
    Method,
    Rest,
    Result,
    Stream,
    StreamMethod,
    TransportSection,
)

DeploymentT = TypeVar("DeploymentT")


def options(
    *,
    deadline: DeadlineSection | None = None,
    batching: BatchingSection | None = None,
    transport: TransportSection | None = None,
    admission: AdmissionSection | None = None,
    autoscaling: AutoscalingSection | None = None,
) -> Callable[[DeploymentT], DeploymentT]:
    """Set options on one deployment. Goes above `@serve.deployment`.

    Args:
        deadline: `initial_s`, `multiplier`, `max_s` and `adaptive`, for probes of its replicas.
            It is not a deadline for requests.
        batching: `auto_limit`, `on_conflict` ("warn" or "error") and `adaptive`.
        transport: `bundle`: True, False, or "auto" for deployments that batch and their callers.
        admission: `timeout_s`, a budget for each request; `shed`, to refuse a request as soon as
            it is known to be too late; and `priority_header` ("lower", "any" or "ignore").
        autoscaling: `target_utilization`, the share of their measured capacity at which to hold the
            replicas. It needs an `autoscaling_config`.
    """
    given: dict[str, Any] = {
        "deadline": deadline,
        "batching": batching,
        "transport": transport,
        "admission": admission,
        "autoscaling": autoscaling,
    }
    refuse(problems_of_a_part(given))
    sections = {name: dict(values) for name, values in given.items() if values}

    def decorate(deployment: DeploymentT) -> DeploymentT:
        from ray import serve

        if not isinstance(deployment, serve.Deployment):
            raise TypeError(
                f"serve_ext.options needs a deployment, not {type(deployment).__name__}. "
                "Put it above @serve.deployment, and call .bind() on the result."
            )
        result: DeploymentT = stored_options.stored_on(deployment, sections)
        return result

    return decorate


@overload
def batch(_func: Function[Item, Rest, Result], /) -> Batched[Item, Later[Result]]: ...
@overload
def batch(_func: Stream[Item, Rest, Result], /) -> Batched[Item, AsyncIterator[Result]]: ...
@overload
def batch(
    _func: Method[Instance, Item, Rest, Result], /
) -> BatchedMethod[Instance, Item, Later[Result]]: ...
@overload
def batch(
    _func: StreamMethod[Instance, Item, Rest, Result], /
) -> BatchedMethod[Instance, Item, AsyncIterator[Result]]: ...
@overload
def batch(
    _func: None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
    *,
    length_fn: Callable[[Any], float] | None = None,
    key_fn: Callable[..., Hashable] | None = None,
    isolate_errors: bool = False,
    overlap: bool = False,
) -> BatchDecorator: ...
def batch(
    _func: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
    *,
    length_fn: Callable[[Any], float] | None = None,
    key_fn: Callable[..., Hashable] | None = None,
    isolate_errors: bool = False,
    overlap: bool = False,
) -> Any:
    """`serve.batch`, with more arguments and a `set_max_concurrent_batches` setter.

    The handler may also be a plain `def` or generator. It then runs on threads of its own, and
    callers await it as usual.

    Args:
        length_fn: Gives the length of a call's first argument. Similar lengths share a batch.
        key_fn: Gets a call's arguments. Only calls whose keys are equal share a batch.
        isolate_errors: Split and retry a failing batch until only its bad items fail, and raise
            an exception that the handler returns for an item to that item's caller. The handler
            may then see an item more than once.
        overlap: Start a full batch before the last one's callers have their answers. The handler
            must then leave its earlier results, and whatever their callers read, untouched.
    """
    from ray import serve

    for name, function in (("length_fn", length_fn), ("key_fn", key_fn)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function such as len, not {function!r}.")
    for name, flag in (("isolate_errors", isolate_errors), ("overlap", overlap)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    stock_decorator = serve.batch(
        max_batch_size=max_batch_size,
        batch_wait_timeout_s=batch_wait_timeout_s,
        max_concurrent_batches=max_concurrent_batches,
        batch_size_fn=batch_size_fn,
    )

    def decorate(handler: Any) -> Any:
        is_async = inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler)
        if not (is_async or inspect.isfunction(handler)):
            raise TypeError(
                f"serve_ext.batch decorates functions, not {handler!r}. "
                "Pass its settings by keyword."
            )
        awaitable = handler if is_async else _wrappers.on_threads(handler, lambda: holder)
        batched = stock_decorator(_wrappers.by_key(awaitable, key_fn) if key_fn else awaitable)
        holder: Any = holder_of(batched)
        extras = Extras(length_fn, isolate_errors, overlap, key_fn, blocks=not is_async)
        stored_extras.store(holder, extras)
        batched.set_max_concurrent_batches = functools.partial(_set_concurrency, holder)
        errors = (Exception,) * isolate_errors + (keys.Failed,) * bool(key_fn)
        return _wrappers.raising(batched, errors) if errors else batched

    return decorate if _func is None else decorate(_func)


def _set_concurrency(holder: Any, new_max_concurrent_batches: int) -> None:
    settings.check("max_concurrent_batches", new_max_concurrent_batches)
    holder.max_concurrent_batches = int(new_max_concurrent_batches)
