"""Five outside, many inside: no more requests are at other work than stock Ray would admit.

A request needs a permit to run. It gives that back while all its tasks wait in batches, or for a
deployment that we sized it for, as a goroutine gives up its thread in a system call. Everything
here runs on the loop of the user's code, so a permit changes hands in one turn.
"""

import asyncio
import types
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from contextvars import Context
from typing import Any, Literal, Protocol

from serve_ext._core.request import Request, current
from serve_ext._core.timeline import REPLICA
from serve_ext._replica.traffic import spending

_State = Literal["working", "parked", "waiting for its tasks"]

# On a future: a task that awaits it is in a batch.
PARKS = "_serve_ext_parks"
# No permit has moved for this long, so those who wait for one are not just passing through.
_STALLED_S = 0.005
# After this long, or twice the longest hold, the holders may be waiting for those who are away.
_DEADLOCK_S = 2.0
# Permits are what holds an app back if all are taken for half of this long.
_BUSY_SPAN_S = 4.0


class Observer(Protocol):
    """Hears what permits cost the app."""

    def held_back(self) -> None: ...

    def deadlocked(self) -> None: ...


class Place:
    """One request's claim on a permit, and what its tasks are doing."""

    permits: "Permits"

    def __init__(self) -> None:
        self.is_open = True
        self.has_permit = self.is_away = False
        self.held_since = 0.0
        self.tasks: dict[_State, int] = {"working": 0, "parked": 0, "waiting for its tasks": 0}
        # The task that is taking a step.
        self.running: _Task | None = None
        # While it waits for a permit.
        self.granted: asyncio.Future[None] | None = None
        self.sleepers: list[asyncio.Future[None]] = []
        # Whether a batch or a callee has failed it.
        self.was_failed = False

    def count(self, before: _State | None, after: _State | None) -> None:
        tasks = self.tasks
        if before:
            tasks[before] -= 1
        if after:
            tasks[after] += 1
        if self.has_permit and tasks["parked"] and not tasks["working"]:
            self.permits.give_back(self)


class _Task:
    """One of a request's tasks."""

    __slots__ = ("children", "downstream")

    def __init__(self) -> None:
        self.children: set[asyncio.Task[Any]] = set()
        # Above 0 while it waits for a deployment that we sized this one for.
        self.downstream = 0

    def state_on(self, awaited: Any) -> _State:
        if self.downstream or hasattr(awaited, PARKS):
            return "parked"
        if awaited in self.children:
            return "waiting for its tasks"
        # One callback is ours. Another shows that `gather`, `wait_for` or the like wants the task.
        if awaited is not None and any(len(each._callbacks or ()) > 1 for each in self.children):
            return "waiting for its tasks"
        return "working"


def _place() -> Place | None:
    return request.place if (request := current.get()) else None


@contextmanager
def downstream() -> Iterator[None]:
    task = (place := _place()) and place.running
    if task:
        task.downstream += 1
    try:
        yield
    finally:
        if task:
            task.downstream -= 1


def late(places: Iterable[Place]) -> Awaitable[object] | None:
    """Waits until these requests have the permits that they are waiting for, if any are."""
    grants = {place.granted for place in places if place.granted}
    # A request may call a batched function from a loop of its own.
    grants = {each for each in grants if each.get_loop() is asyncio.get_running_loop()}
    return asyncio.wait(grants) if grants else None


class Permits:
    """One replica's permits. Those who come back from a batch go before those who enter."""

    def __init__(
        self, count: int, observer: Observer, is_users_work: Callable[[Any], bool]
    ) -> None:
        self.count = count
        self.held = self.away = 0
        self._observer = observer
        self._loop = loop = asyncio.get_running_loop()
        self._entering: deque[Place] = deque()
        self._returning: deque[Place] = deque()
        # Those who have been granted a permit, and have yet to run.
        self.waking = 0
        self._moved_at = self._span_began_at = loop.time()
        self._longest_hold_s = self._busy_s = 0.0
        self._watchdog: asyncio.TimerHandle | None = None
        self._is_users_work = is_users_work
        self._make_task: Any = loop.get_task_factory() or _plain_task
        loop.set_task_factory(self._create_task)

    def is_stalled(self) -> bool:
        """Whether a request that came now would only wait. Any thread may ask."""
        is_still = not self.waking and self._loop.time() - self._moved_at > _STALLED_S
        return is_still and len(self._entering) >= self.count

    def close(self) -> None:
        """Let everyone through from now on. Any thread may call this."""

        def close() -> None:
            if self._loop.get_task_factory() == self._create_task:
                is_plain = self._make_task is _plain_task
                self._loop.set_task_factory(None if is_plain else self._make_task)
            self.count = 2**31
            self._grant()

        self._loop.call_soon_threadsafe(close)

    async def call(self, request: Request, start: Callable[[], Any], may_park: bool = True) -> Any:
        """Run a request's handler."""
        async with self._permit(request) as place:
            return await (self._run(place, start()) if may_park else start())

    async def relay(self, request: Request, chunks: Any) -> AsyncIterator[Any]:
        """Run a request's streaming handler."""
        async with self._permit(request) as place, aclosing(chunks):
            while True:
                try:
                    chunk = await self._run(place, anext(chunks))
                except StopAsyncIteration:
                    return
                yield chunk

    @asynccontextmanager
    async def _permit(self, request: Request) -> AsyncIterator[Place]:
        place = request.place
        assert place is not None
        place.permits = self
        place.tasks["working"] += 1
        try:
            if self._entering or not self._has_room_to_enter():
                await self._wait(place, self._entering)
            else:
                self._take(place)
            if not request.advance("started"):
                raise asyncio.CancelledError
            yield place
        finally:
            place.is_open = False
            if place.has_permit:
                self._release(place)
            self.away -= place.is_away
            place.is_away = False
            self._wake(place)
            self._grant()

    def give_back(self, place: Place) -> None:
        self._release(place)
        place.is_away, self.away = True, self.away + 1
        self._grant()

    @types.coroutine
    def _run(self, place: Place, work: Any) -> Generator[Any, Any, Any]:
        """Takes the steps of one of the request's tasks, each only while that has a permit."""
        task, thrown = _Task(), None
        while True:
            if place.is_open and not place.has_permit and not isinstance(thrown, GeneratorExit):
                try:
                    yield from self._come_back(place).__await__()
                except BaseException as error:
                    # It is being cancelled, perhaps again and again, and must be able to end.
                    thrown = error
                    if place.is_open and not place.has_permit:
                        self._take(place)
            outer, place.running = place.running, task
            try:
                awaited = work.send(None) if thrown is None else work.throw(thrown)
            except StopIteration as end:
                return end.value
            finally:
                place.running, thrown = outer, None
            state = task.state_on(awaited)
            if state != "working":
                place.count("working", state)
            try:
                yield awaited
            except BaseException as error:
                thrown = error
                place.was_failed |= state == "parked" and isinstance(error, Exception)
            if state != "working":
                place.count(state, "working")

    def _create_task(self, loop: Any, work: Any, **options: Any) -> Any:
        place = _place()
        parent = place and place.is_open and place.running
        if not (place and parent) or parent.downstream or not self._is_users_work(work):
            return self._make_task(loop, work, **options)

        async def run() -> Any:
            return await self._run(place, work)

        def ended(task: asyncio.Task[Any]) -> None:
            # It may have been cancelled before its first step.
            work.close()
            parent.children.discard(task)
            place.count("working", None)

        place.tasks["working"] += 1
        parent.children.add(task := self._make_task(loop, run(), **options))
        task.add_done_callback(ended)
        return task

    async def _come_back(self, place: Place) -> None:
        if not self._returning and self.held < self.count:
            self._take(place)
        while place.is_open and not place.has_permit:
            await self._wait(place, self._returning)

    def _has_room_to_enter(self) -> bool:
        """One is kept for those who are away, as they may hold a lock that the others need."""
        return self.held + bool(self.away) < self.count

    async def _wait(self, place: Place, line: deque[Place]) -> None:
        if not place.granted:
            place.granted = self._loop.create_future()
            line.append(place)
            if line is self._returning and not self._watchdog:
                self._watchdog = self._loop.call_later(_DEADLOCK_S, self._watch, context=Context())
        # A future of its own, as the cancellation of one task must not reach the request's others.
        place.sleepers.append(woken := self._loop.create_future())
        with spending(REPLICA):
            await woken

    def _take(self, place: Place) -> None:
        self._note_move()
        self.held, self.away = self.held + 1, self.away - place.is_away
        place.has_permit, place.is_away, place.held_since = True, False, self._moved_at
        self._wake(place)

    def _release(self, place: Place) -> None:
        self._note_move()
        self.held, place.has_permit = self.held - 1, False
        self._longest_hold_s = max(self._longest_hold_s, self._moved_at - place.held_since)

    def _wake(self, place: Place) -> None:
        if granted := place.granted:
            place.granted = None
            granted.set_result(None)
            for woken in place.sleepers:
                if not woken.done():
                    woken.set_result(None)
            place.sleepers.clear()
            self.waking += 1
            self._loop.call_soon(self._has_woken)

    def _has_woken(self) -> None:
        self.waking -= 1

    def _grant(self) -> None:
        while self._returning and self.held < self.count:
            if (place := self._returning.popleft()).granted:
                self._take(place)
        while self._entering and not self._returning and self._has_room_to_enter():
            if (place := self._entering.popleft()).granted:
                self._take(place)

    def _note_move(self) -> None:
        now = self._loop.time()
        if not self._has_room_to_enter():
            self._busy_s += now - self._moved_at
        self._moved_at = now
        if (span_s := now - self._span_began_at) >= _BUSY_SPAN_S:
            if self._busy_s > span_s / 2:
                self._observer.held_back()
            self._span_began_at, self._busy_s = now, 0.0

    def _watch(self) -> None:
        self._watchdog = None
        if waiting := [place for place in self._returning if place.granted]:
            patience_s = max(_DEADLOCK_S, 2 * self._longest_hold_s)
            if (left_s := self._moved_at + patience_s - self._loop.time()) < _STALLED_S:
                self._observer.deadlocked()
                for place in waiting:
                    self._take(place)
            self._watchdog = self._loop.call_later(max(left_s, _DEADLOCK_S), self._watch)


def _plain_task(loop: Any, work: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(work, loop=loop, **options)
