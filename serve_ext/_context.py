"""The context variables that belong to one request."""

from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_of_a_request: list[ContextVar[Any]] = []


def of_a_request(variable: ContextVar[T | None]) -> ContextVar[T | None]:
    _of_a_request.append(variable)
    return variable


def leave_request() -> None:
    """For work that is done for many requests, and must not end or be ranked with one of them."""
    for variable in _of_a_request:
        variable.set(None)
