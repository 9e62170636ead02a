"""Side effects and gates, kept in files so that every process sees them."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PATIENCE_S = 20
_POLL_S = 0.02


async def until(condition: Callable[[], Any], seconds: float = PATIENCE_S) -> bool:
    end = time.monotonic() + seconds
    while not (is_so := condition()) and time.monotonic() < end:
        await asyncio.sleep(_POLL_S)
    return bool(is_so)


def block_until(condition: Callable[[], Any], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not (is_so := condition()) and time.monotonic() < end:
        time.sleep(_POLL_S / 2)
    return bool(is_so)


class Journal:
    """What has happened on behalf of one request."""

    def __init__(self, path: str) -> None:
        self.path, self._gate = Path(path), Path(f"{path}.open")

    def note(self, *event: Any) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def events(self) -> list[list[Any]]:
        """Sorted, as different processes race."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [json.loads(line) for line in sorted(lines)]

    def has(self, *event: Any) -> bool:
        return [*event] in self.events()

    def is_settled(self) -> bool:
        kinds = [event[1] for event in self.events()]
        return kinds.count("began") == sum(map(kinds.count, ("finished", "cancelled", "failed")))

    def open(self) -> None:
        self._gate.touch()

    def is_open(self) -> bool:
        return self._gate.exists()

    @contextmanager
    def work(self, name: str) -> Iterator[None]:
        self.note(name, "began")
        try:
            yield
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            self.note(name, "cancelled")
            raise
        except Exception:
            self.note(name, "failed")
            raise
        self.note(name, "finished")

    async def wait(self, name: str) -> None:
        with self.work(name):
            await until(self.is_open, 3 * PATIENCE_S)

    def block(self, name: str) -> None:
        with self.work(name):
            block_until(self.is_open, 3 * PATIENCE_S)
