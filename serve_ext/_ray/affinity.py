"""Tells whether a user's router class may be tying requests to replicas that hold their state.

A class that balances load can be asked to choose without a replica. One that hashes a key of its
own would then name the wrong shard. Ray has no way to declare that, so it is read from what the
class does.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

# These say nothing about what is asked, or are ties that ejection allows for.
_NEUTRAL = frozenset(
    (
        *("created_at", "future", "metadata", "resolved", "routing_context"),
        *("internal_request_id", "multiplexed_model_id", "session_id"),
    )
)
# Other tasks and threads read a request too, while its router's class is being asked.
_asking: ContextVar["Affinity | None"] = ContextVar("serve_ext_asking", default=None)


class Affinity:
    """What one router's class has shown of itself."""

    def __init__(self, kind: type) -> None:
        # To Ray's own classes, affinity is only a preference.
        self._is_rays = kind.__module__.startswith("ray.")
        self.reads_requests = self._has_varied = False
        self._last: tuple[object, Hashable] = None, None

    @property
    def is_possible(self) -> bool:
        """It looks into requests, or has sent them all to one replica, as to a leader."""
        return not self._is_rays and (self.reads_requests or not self._has_varied)

    def chose(self, named: list[Hashable], shown: list[Any]) -> None:
        if named and not self._has_varied:
            shown_before, named_before = self._last
            self._has_varied = len(named) > 1 or (
                shown is shown_before and named[0] != named_before
            )
            self._last = shown, named[0]

    @contextmanager
    def watching(self, pending: Any) -> Iterator[None]:
        """By their class, so that the router still gets Ray's own objects."""
        watched = () if self._is_rays or self.reads_requests else (pending, pending.metadata)
        kinds = [each.__class__ for each in watched]
        for each, kind in zip(watched, kinds, strict=True):
            each.__class__ = _telling(kind)
        token = _asking.set(self)
        try:
            yield
        finally:
            for each, kind in zip(watched, kinds, strict=True):
                each.__class__ = kind
            _asking.reset(token)


@cache
def _telling(kind: type) -> type:
    def read(self: Any, name: str) -> Any:
        if name not in _NEUTRAL:
            # First, so that no copy or pickle is of this class.
            self.__class__ = kind
            if affinity := _asking.get():
                affinity.reads_requests = True
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": read})
