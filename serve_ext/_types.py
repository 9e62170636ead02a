"""The types of the public decorators. Only type checkers need them."""

# A method of a subclass of list would also match as a function. No other handler does.
# mypy: disable-error-code="overload-overlap"

from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from typing import (
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    overload,
)

Item = TypeVar("Item")
Result = TypeVar("Result")
Instance = TypeVar("Instance")
Rest = ParamSpec("Rest")
Item_contra = TypeVar("Item_contra", contravariant=True)
Instance_contra = TypeVar("Instance_contra", contravariant=True)
Out_co = TypeVar("Out_co", covariant=True)

Later: TypeAlias = Coroutine[Any, Any, Result]
# What a handler is before it is decorated.
Results: TypeAlias = Later[Collection[Result]] | Collection[Result]
Chunks: TypeAlias = AsyncIterator[Collection[Result]] | Iterator[Collection[Result]]
Function: TypeAlias = Callable[Concatenate[list[Item], Rest], Results[Result]]
Method: TypeAlias = Callable[Concatenate[Instance, list[Item], Rest], Results[Result]]
Stream: TypeAlias = Callable[Concatenate[list[Item], Rest], Chunks[Result]]
StreamMethod: TypeAlias = Callable[Concatenate[Instance, list[Item], Rest], Chunks[Result]]


class DeadlineSection(TypedDict, total=False):
    """The `deadline` argument of `serve_ext.options`."""

    initial_s: float
    multiplier: float
    max_s: float
    adaptive: bool


class FunctionSection(TypedDict, total=False):
    """One function's settings under `batching.functions`."""

    max_batch_size: int
    batch_wait_timeout_s: float


class BatchingSection(TypedDict, total=False):
    """The `batching` argument of `serve_ext.options`."""

    auto_limit: bool | Literal["auto"]
    on_conflict: Literal["warn", "error"]
    adaptive: bool | Literal["auto"]
    functions: dict[str, FunctionSection]


class TransportSection(TypedDict, total=False):
    """The `transport` argument of `serve_ext.options`."""

    bundle: bool | Literal["auto"]


class AdmissionSection(TypedDict, total=False):
    """The `admission` argument of `serve_ext.options`."""

    timeout_s: float | None
    shed: bool
    priority_header: Literal["lower", "any", "ignore"]
    tenant_header: str | None
    tenant_weights: Mapping[str, float]


class ModelsSection(TypedDict, total=False):
    """The `models` argument of `serve_ext.options`."""

    place: bool
    concurrent_loads: int
    max_bytes: float | None
    preload: Sequence[str]


class AutoscalingSection(TypedDict, total=False):
    """The `autoscaling` argument of `serve_ext.options`."""

    target_utilization: float | None


class RoutingSection(TypedDict, total=False):
    """The `routing` argument of `serve_ext.options`."""

    eject: bool | Literal["auto"]


class RetrySection(TypedDict, total=False):
    """The `retry` argument of `serve_ext.options`."""

    attempts: int


class Handle(Protocol):
    """A deployment's handle, or one of its methods."""

    @property
    def deployment_name(self) -> str: ...

    def remote(self, *args: Any, **kwargs: Any) -> Any: ...


class Gathered(Protocol):
    """What `serve_ext.gathered` returns."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Later[Any]: ...

    def options(self, *, multiplexed_model_id: str = ..., session_id: str = ...) -> "Gathered": ...


class _Setters(Protocol):
    """What can be changed on a batched function while it runs."""

    def set_max_batch_size(self, new_max_batch_size: int) -> None: ...

    def set_batch_wait_timeout_s(self, new_batch_wait_timeout_s: float) -> None: ...

    def set_max_concurrent_batches(self, new_max_concurrent_batches: int) -> None: ...


class Batched(_Setters, Protocol[Item_contra, Out_co]):
    """A batched function. Only its first argument is typed, as no type can unwrap the others."""

    def __call__(self, item: Item_contra, /, *args: Any, **kwargs: Any) -> Out_co: ...


class BatchedMethod(_Setters, Protocol[Instance_contra, Item_contra, Out_co]):
    """A batched method, as its class holds it."""

    def __call__(
        self, instance: Instance_contra, item: Item_contra, /, *args: Any, **kwargs: Any
    ) -> Out_co: ...

    @overload
    def __get__(
        self, instance: None, owner: Any, /
    ) -> "BatchedMethod[Instance_contra, Item_contra, Out_co]": ...
    @overload
    def __get__(
        self, instance: Instance_contra, owner: Any = None, /
    ) -> Batched[Item_contra, Out_co]: ...


class BatchDecorator(Protocol):
    """What `serve_ext.batch(...)` returns."""

    @overload
    def __call__(
        self, handler: Function[Item, Rest, Result], /
    ) -> Batched[Item, Later[Result]]: ...
    @overload
    def __call__(
        self, handler: Stream[Item, Rest, Result], /
    ) -> Batched[Item, AsyncIterator[Result]]: ...
    @overload
    def __call__(
        self, handler: Method[Instance, Item, Rest, Result], /
    ) -> BatchedMethod[Instance, Item, Later[Result]]: ...
    @overload
    def __call__(
        self, handler: StreamMethod[Instance, Item, Rest, Result], /
    ) -> BatchedMethod[Instance, Item, AsyncIterator[Result]]: ...
