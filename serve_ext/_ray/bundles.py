"""What the doctor reads of a replica's bundles.

FROZEN: other releases' doctors call `snapshot`.
"""

from collections.abc import Callable
from typing import Any

sources: list[Callable[[], dict[str, Any] | None]] = []


def snapshot() -> dict[str, Any] | None:
    return next((source() for source in sources), None)
