"""How a replica's window reaches routers, callers and the doctor. Sizing and routing meet here.

Ray's replies have room for one number, the replica's load, which routers compare with the limit in
the config. So a replica adds the closed part of its limit to that number, and any router then sees
exactly the slots that are free. A router that marks a request gets both figures packed into one.

FROZEN: other releases read the mark, the packing and `snapshot`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

# On a request's metadata: its router can unpack the reply.
READS_WINDOW = "_serve_ext_reads_window_2"
_BITS = 24


class Load(NamedTuple):
    """What a replica with a window says when it accepts or refuses a request."""

    ongoing: int
    window: int
    # It is in slow start, so slots may open with no request ending.
    is_growing: bool

    def pack(self) -> int:
        return (2 * self.window + self.is_growing) << _BITS | self.ongoing


def unpack(number: int) -> Load | None:
    """None for a plain count."""
    window, is_growing = divmod(number >> _BITS, 2)
    return Load(number % (1 << _BITS), window, bool(is_growing)) if window else None


# Each hears of the requests that a deployment's replicas admit in all:
# (app, deployment, total, whether that is about to grow).
followers: list[Callable[[str, str, int, bool], None]] = []
# This replica's window, if it has one.
sources: list[Callable[[], dict[str, Any] | None]] = []


def snapshot() -> dict[str, Any] | None:
    return next((source() for source in sources), None)
