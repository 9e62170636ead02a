"""The batched functions of this process, as the doctor sees them.

FROZEN: a doctor of any release finds `snapshot` here, through `sys.modules`.
"""

from collections.abc import Callable
from typing import Any

# Batching adds its own when it is loaded.
sources: list[Callable[[], list[dict[str, Any]]]] = []


def snapshot() -> list[dict[str, Any]]:
    return [entry for source in sources for entry in source()]
