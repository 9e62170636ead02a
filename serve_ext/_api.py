"""The public functions. Importing this module loads nothing of Ray's."""

# As in `_types`.
# mypy: disable-error-code="overload-overlap"

import functools
import inspect
import math
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from operator import length_hint
from typing import Any, Literal, TypeVar, overload

from serve_ext import _clock
from serve_ext._batching import columns, keys, shapes, threads, wrappers
from serve_ext._batching.lists import map_items
from serve_ext._core.request import PRIORITIES, Asked, asked, terms_in_force
from serve_ext._core.settings import problems_of_a_part, refuse
from serve_ext._core.tenants import name_of
from serve_ext._deploy.discovery import holder_of
from serve_ext._ray import profile
from serve_ext._types import (
    AdmissionSection,
    AutoscalingSection,
    BatchDecorator,
    Batched,
    BatchedMethod,
    BatchingSection,
    DeadlineSection,
    Function,
    Gathered,
    Handle,
    Instance,
    Item,
    Later,
    Method,
    ModelsSection,
    Rest,
    Result,
    RetrySection,
    RoutingSection,
    Stream,
    StreamMethod,
    TransportSection,
)

DeploymentT = TypeVar("DeploymentT")
_RAYS_SIZE = 10


def options(
    *,
    deadline: DeadlineSection | None = None,
    batching: BatchingSection | None = None,
    transport: TransportSection | None = None,
    admission: AdmissionSection | None = None,
    models: ModelsSection | None = None,
    autoscaling: AutoscalingSection | None = None,
    routing: RoutingSection | None = None,
    retry: RetrySection | None = None,
) -> Callable[[DeploymentT], DeploymentT]:
    """Set options on one deployment. Goes above `@serve.deployment`.

    Args:
        deadline: `initial_s`, `multiplier`, `max_s` and `adaptive`, for probes of its replicas.
            It is not a deadline for requests.
        batching: `auto_limit`, which raises `max_ongoing_requests` where the source shows that to
            be safe ("auto"), always (True) or never (False); `on_conflict` ("warn" or "error");
            `adaptive`; and `functions`, which sets a batched function's size and wait by its name.
        transport: `bundle`: True, False, or "auto" for deployments that batch and their callers.
        admission: `timeout_s`, a budget for each request; `shed`, to refuse a request as soon as
            it is known to be too late; `priority_header` ("lower", "any" or "ignore");
            `tenant_header`, which names whom a request is for; and `tenant_weights`.
        models: For `@serve.multiplexed`: `place`, to choose where models go and which stay;
            `concurrent_loads`; `preload`, the ids to load before a replica takes traffic; and
            `max_bytes`, a budget for all of a replica's models.
        autoscaling: `target_utilization`, the share of their measured capacity at which to hold the
            replicas. It needs an `autoscaling_config`.
        routing: `eject`, to keep requests away from a replica that fails or hangs unlike its peers.
            Under "auto", that needs Ray's default router, and requests without a session id.
        retry: `attempts`. Above 1, a request whose replica dies or is broken goes to another, and
            so may run more than once.
    """
    given: dict[str, Any] = {
        "deadline": deadline,
        "batching": batching,
        "transport": transport,
        "admission": admission,
        "models": models,
        "autoscaling": autoscaling,
        "routing": routing,
        "retry": retry,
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
        result: DeploymentT = profile.stored_on(deployment, sections)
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
    max_batch_size: int | None = None,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
    *,
    sizes: Sequence[int] | None = None,
    length_fn: Callable[[Any], float] | None = None,
    key_fn: Callable[..., Hashable] | None = None,
    isolate_errors: bool = False,
    overlap: bool = False,
) -> BatchDecorator: ...
def batch(
    _func: Callable[..., Any] | None = None,
    /,
    max_batch_size: int | None = None,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
    *,
    sizes: Sequence[int] | None = None,
    length_fn: Callable[[Any], float] | None = None,
    key_fn: Callable[..., Hashable] | None = None,
    isolate_errors: bool = False,
    overlap: bool = False,
) -> Any:
    """`serve.batch`, with more arguments and a `set_max_concurrent_batches` setter.

    The handler may also be a plain `def` or generator. It then runs on threads of its own, and
    callers await it as usual.

    Args:
        max_batch_size: By default 10, as in Ray, or the largest of `sizes`.
        sizes: The only sizes that the handler sees, for a model that compiles each shape. A shorter
            batch is padded with copies of one of its calls, whose results are dropped.
        length_fn: Gives the length of a call's first argument. Similar lengths share a batch.
        key_fn: Gets a call's arguments. Only calls whose keys are equal share a batch.
        isolate_errors: Split and retry a failing batch until only its bad items fail, and raise
            an exception that the handler returns for an item to that item's caller. The handler
            may then see an item more than once.
        overlap: Start a full batch before the last one's callers have their answers. The handler
            must then leave its earlier results, and whatever their callers read, untouched.
    """
    from ray import cloudpickle, serve

    for module in columns, keys, shapes, threads, wrappers:
        cloudpickle.register_pickle_by_value(module)
    for name, function in (("length_fn", length_fn), ("key_fn", key_fn)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function such as len, not {function!r}.")
    for name, flag in (("isolate_errors", isolate_errors), ("overlap", overlap)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    fixed = None if sizes is None else shapes.checked(sizes, max_batch_size, bool(batch_size_fn))
    if fixed:
        max_batch_size = fixed[-1]
    stock_decorator = serve.batch(
        max_batch_size=_RAYS_SIZE if max_batch_size is None else max_batch_size,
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
        handler = shapes.padded(handler, fixed) if fixed else handler
        awaitable = handler if is_async else wrappers.on_threads(handler, lambda: holder, overlap)
        batched = stock_decorator(wrappers.by_key(awaitable, key_fn) if key_fn else awaitable)
        holder: Any = holder_of(batched)
        extras = wrappers.Extras(length_fn, isolate_errors, overlap, key_fn, not is_async, fixed)
        wrappers.store(holder, extras)
        batched.set_max_concurrent_batches = functools.partial(wrappers.set_concurrency, holder)
        errors = (Exception,) * isolate_errors + (keys.Failed,) * bool(key_fn)
        return wrappers.raising(batched, errors) if errors else batched

    return decorate if _func is None else decorate(_func)


async def warm_up(fn: Batched[Item, Any], item: Item, /, *args: Any, **kwargs: Any) -> None:
    """Run one example call at every batch size that `fn` may use, on the handler's own threads.

    Await it in an `async def __init__`, once for each length or key that matters. The replica then
    compiles nothing under traffic, and knows what each size costs.

    Args:
        fn: A batched function or method.
        item: With the other arguments, those of one call of it.
    """
    from serve_ext._batching.warm_up import WarmUp
    from serve_ext._ray.batching import queue_here

    if not (holder := holder_of(fn)):
        raise TypeError(
            "serve_ext.warm_up needs a function under @serve_ext.batch or @serve.batch, such as "
            f"self.embed, and not {getattr(fn, '__qualname__', f'a {type(fn).__name__}')}."
        )
    receiver: list[Any] = [fn.__self__] if inspect.ismethod(fn) else []
    await WarmUp(holder, receiver, (item, *args), kwargs).run(queue_here(holder))


def gathered(handle: Handle, /) -> Gathered:
    """Make a handle's calls travel in lists, which costs far less for each of them.

    Await the result as a function, with one item: `await gathered(model.embed)(text)`. Each item
    keeps its own result, error, budget and cancellation, but Serve logs a list as one request.

    Args:
        handle: A deployment's handle, or one of its methods, that leads to a batched function.
            For any other function, ordinary calls are sent.
    """
    from ray.serve.handle import DeploymentHandle

    from serve_ext._ray.gathered_call import GatheredCall

    given: Any = handle
    if not isinstance(given, DeploymentHandle):
        raise TypeError(
            "serve_ext.gathered needs a deployment's handle or one of its methods, such as "
            f"model.embed without .remote, and not a {type(handle).__name__}. Call it in the "
            "constructor that is given the handle."
        )
    if given.handle_options.stream:
        raise TypeError(
            "serve_ext.gathered cannot gather streams. Use the handle itself, or leave out "
            "stream=True."
        )
    return GatheredCall(handle, gathered)


@overload
async def map(
    fn: Handle, items: Iterable[Any], *, return_exceptions: bool = False
) -> list[Any]: ...
@overload
async def map(
    fn: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    *,
    return_exceptions: Literal[False] = False,
) -> list[Result]: ...
@overload
async def map(
    fn: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, return_exceptions: bool
) -> list[Result | Exception]: ...
async def map(fn: Any, items: Iterable[Any], *, return_exceptions: bool = False) -> list[Any]:
    """Call `fn` for each item, and return the results in order.

    Only a window of the items is in flight, and other callers share their batches.

    Args:
        fn: A batched function, a `gathered` handle, a `functools.partial` of either, or a handle's
            method.
        items: Any iterable but a string. It is read as the window moves.
        return_exceptions: Give each item's error in its place. Otherwise the first error cancels
            the other items, and is raised with its item's index in a note.
    """
    from serve_ext._ray.maps import callee_of

    if isinstance(items, str | bytes | bytearray):
        raise TypeError(
            f"serve_ext.map got one {type(items).__name__} as its items, and would map its "
            "characters. Put it in a list."
        )
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(
            "serve_ext.map needs its items in a list or another iterable, "
            f"not of type {type(items).__name__}."
        ) from None
    callee = callee_of(fn, gathered)
    return await map_items(callee, iterator, length_hint(items), return_exceptions)


def request(
    *,
    priority: Literal["high", "normal", "low"] | None = None,
    timeout_s: float | None = None,
    tenant: str | None = None,
) -> AbstractContextManager[None]:
    """Set the priority, the budget and the tenant of the calls made inside a `with` block.

    Args:
        priority: Replaces the priority of the request that is being served.
        timeout_s: Counted from the start of the block. A call that is still unanswered by then is
            cancelled and raises `TimeoutError`. It never extends the budget that is in force.
        tenant: Whom the calls are for. Each queue shares the model's time fairly among tenants.
    """
    if not isinstance(tenant, str | None):
        raise TypeError(f"tenant is a {type(tenant).__name__}. Use a string, or None.")
    if priority is not None and priority not in PRIORITIES:
        raise ValueError(f"priority is {priority!r}. Use 'high', 'normal' or 'low'.")
    if timeout_s is not None:
        remedy = f"timeout_s is {timeout_s!r}. Use a number of seconds above 0, or None."
        if isinstance(timeout_s, bool) or not isinstance(timeout_s, Real):
            raise TypeError(remedy)
        if not float(timeout_s) > 0:
            raise ValueError(remedy)
    rank = None if priority is None else PRIORITIES.index(priority)
    return _asking(rank, timeout_s, tenant and name_of(tenant))


@contextmanager
def _asking(priority: int | None, timeout_s: float | None, tenant: str | None) -> Iterator[None]:
    block = (outer := asked.get()) or Asked()
    cutoff = min(block.cutoff, _clock.now() + (timeout_s or math.inf))
    priority = block.priority if priority is None else priority
    asked.set(Asked(priority, cutoff, block.flow, block.tenant if tenant is None else tenant))
    try:
        yield
    finally:
        # Not `reset`, which raises when a generator is closed from another context.
        asked.set(outer)


def time_left() -> float | None:
    """The seconds that remain of the current request's budget, or None if it has no budget."""
    deadline = terms_in_force().deadline
    return None if deadline == math.inf else max(0.0, deadline - _clock.now())
