"""Lets each attempt at one request read it from the start. Runs in the proxy.

A replica fetches the body from the proxy, which hands it out once. If that replica is lost before
its acceptance is seen, Ray sends the request to another, which would wait for an HTTP body
for ever, or see a gRPC client's stream without its start.
"""

from collections.abc import Callable, Sequence
from typing import Any

KEPT_BYTES = 256 * 1024
# What a message weighs besides its payload, so that empty ones cannot pile up.
_ENVELOPE_BYTES = 256


class Replay:
    """The start of one request's messages, and how far each attempt has read."""

    def __init__(self, bytes_of: Callable[[Any], int]) -> None:
        self._bytes_of = bytes_of
        self._kept: list[Any] = []
        self._dropped = 0
        self._bytes = 0
        self._read_by: dict[int, int] = {}

    def is_behind(self, attempt: int) -> bool:
        return self._read_by.get(attempt, 0) < self._dropped + len(self._kept)

    def read(self, attempt: int, arrived: Sequence[Any]) -> list[Any] | None:
        """Add what has arrived. Return all that is new to this attempt, or None if some is gone."""
        start = self._read_by.get(attempt, 0) - self._dropped
        self._kept += arrived
        if self._bytes <= KEPT_BYTES:
            self._bytes += sum(_ENVELOPE_BYTES + self._bytes_of(each) for each in arrived)
        if start < 0:
            return None
        unread = self._kept[start:]
        self._read_by[attempt] = total = self._dropped + len(self._kept)
        if self._bytes > KEPT_BYTES:
            self._kept, self._dropped = [], total
        return unread
