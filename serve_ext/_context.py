"""The context variables that belong to one request."""

from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class GiveBack(Protocol):
    """The way back to the router, for a request whose handler has not started."""

    def is_open(self) -> bool: ...

    def send(self) -> None: ...


_of_a_request: list[ContextVar[Any]] = []


def of_a_request(variable: ContextVar[T | None]) -> ContextVar[T | None]:
    _of_a_request.append(variable)
    return variable


def leave_request() -> None:
    """For work that is done for many requests, and must not end or be ranked with one of them."""
    for variable in _of_a_request:
        variable.set(None)


give_back: ContextVar[GiveBack | None] = of_a_request(ContextVar("give_back", default=None))
