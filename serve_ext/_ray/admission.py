"""What this process's queues have passed over, refused and served late, as the doctor sees it.

FROZEN: other releases' doctors call `snapshot`.
"""

from collections import Counter
from typing import Any

FIELDS = ("application", "deployment", "queue", "priority", "outcome")
counts: Counter[tuple[str, ...]] = Counter()


def snapshot() -> list[dict[str, Any]]:
    return [
        {**dict(zip(FIELDS, key, strict=True)), "count": count}
        for key, count in counts.copy().items()
    ]
