"""The replica's end: runs each request of a bundle in its own task, and groups what is ready."""

import asyncio
import pickle
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Protocol

from serve_ext._transport import family, wire
from serve_ext._transport.family import Family


class Host(Protocol):
    """What Serve's replica does for a bundle."""

    def handle(self, request: Any) -> AsyncGenerator[Any, None]:
        """Yields the acknowledgement, and then the request's values."""

    def pack(self, value: Any) -> tuple[Any, int] | None:
        """The packed value and its size. None if it has to be an object of its own."""

    def failure(self, error: BaseException) -> Any:
        """The value that makes a caller raise this error."""


class _Outbox:
    """The events of one bundle that have yet to be sent."""

    def __init__(self) -> None:
        self.events: deque[tuple[int, int, Any, int]] = deque()
        self.changed = asyncio.Event()
        self.acknowledged = asyncio.Event()
        self.fault: BaseException | None = None

    def add(self, number: int, event: int, detail: Any = None, size: int = 0) -> None:
        self.events.append((number, event, detail, size))
        self.changed.set()


class _Running:
    """One request of a bundle, until its end."""

    task: asyncio.Task[None]

    def __init__(self, number: int, outbox: _Outbox) -> None:
        self.number, self.outbox = number, outbox
        self.family = Family(is_bundled=True)
        self.has_answered = False
        self.collector: asyncio.Future[Any] | None = None

    def cancel(self) -> None:
        self.family.cancel()
        self.task.cancel()


class Receiver:
    """Every bundle on one replica."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._running: dict[tuple[str, int], _Running] = {}
        self.open_bundles = 0

    async def serve(self, router: str, bundle: list[tuple[int, Any]]) -> AsyncIterator[Any]:
        outbox, numbers = _Outbox(), {number for number, _ in bundle}
        for number, request in bundle:
            running = self._running[router, number] = _Running(number, outbox)
            running.task = asyncio.create_task(self._run(router, running, request))
        del running, request
        bundle.clear()
        self.open_bundles += 1
        try:
            while numbers:
                await outbox.changed.wait()
                if outbox.fault:
                    raise outbox.fault
                group, apart = self._next_group(outbox)
                numbers -= {number for number, event, _ in group if event >= wire.ENDED}
                yield pickle.dumps(group)
                outbox.acknowledged.set()
                while apart:
                    yield apart.pop()
        finally:
            self.open_bundles -= 1
            self.cancel(router, numbers)

    def cancel(self, router: str, numbers: Any) -> None:
        for number in numbers:
            if running := self._running.get((router, number)):
                running.cancel()

    async def collect(self, router: str, number: int) -> Any:
        """The request's result, unless that is on its way in a group already."""
        running = self._running.get((router, number))
        if running is None or running.has_answered:
            return None
        running.collector = asyncio.get_running_loop().create_future()
        running.outbox.add(number, wire.COLLECTED)
        try:
            return await running.collector
        except asyncio.CancelledError:
            running.cancel()
            raise

    @staticmethod
    def _next_group(outbox: _Outbox) -> tuple[list[tuple[int, int, Any]], list[Any]]:
        group: list[tuple[int, int, Any]] = []
        apart: list[Any] = []
        room, events = wire.MOST_BYTES, outbox.events
        while events and not apart and (not group or events[0][3] <= room):
            number, event, detail, size = events.popleft()
            if event == wire.VALUE_APART:
                apart, detail = [detail], None
            group.append((number, event, detail))
            room -= size
        if not events:
            outbox.changed.clear()
        return group, apart

    async def _run(self, router: str, running: _Running, request: Any) -> None:
        number, outbox = running.number, running.outbox
        family.current.set(running.family)
        try:
            try:
                async with aclosing(self._host.handle(request)) as outputs:
                    outbox.add(number, wire.ACKNOWLEDGED, acknowledgement := await anext(outputs))
                    if acknowledgement[0]:
                        # A router retries what was not acknowledged, so that must not have run.
                        await outbox.acknowledged.wait()
                    async for value in outputs:
                        self._answer(running, value)
            except asyncio.CancelledError:
                outbox.add(number, wire.CANCELLED)
            except BaseException as error:
                self._fail(running, self._host.failure(error))
            else:
                outbox.add(number, wire.ENDED)
        except BaseException as fault:
            outbox.fault = fault
            outbox.changed.set()
        finally:
            del self._running[router, number]
            running.family.close()
            if running.collector:
                running.collector.cancel()

    def _answer(self, running: _Running, value: Any) -> None:
        running.has_answered = True
        if running.collector:
            if not running.collector.done():
                running.collector.set_result(value)
        elif packed := self._host.pack(value):
            running.outbox.add(running.number, wire.VALUE, *packed)
        else:
            running.outbox.add(running.number, wire.VALUE_APART, value)

    def _fail(self, running: _Running, failure: Any) -> None:
        if running.collector and not running.collector.done():
            running.collector.set_result(failure)
        packed = failure.to_bytes()
        running.outbox.add(running.number, wire.ENDED, packed, len(packed))
