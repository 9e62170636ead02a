"""Keeps a router's view of the models up to date, while it has requests that name one."""

import asyncio
import math
from collections.abc import Callable, Hashable
from contextvars import Context

from serve_ext._core import protocol
from serve_ext._core.protocol import Held, ModelReport
from serve_ext._models.view import Shelf, Shelves
from serve_ext._routing.pool import NotUnderstood, ReplicaPool

# The asking stops after this long without such a request.
_IDLE_S = 10.0
# The first request after that waits this long, at most, for the replicas' answers.
_PATIENCE_S = 0.25
# A replica that could not be asked, or has no models, is asked again after this long.
_AGAIN_S = 5.0
# Each replica is asked no more often than this, however quickly its models change.
_SHORTEST_GAP_S = 0.02


class Watcher:
    """Has one question open to each replica, which that answers when its models change."""

    def __init__(self, pool: ReplicaPool, changed: Callable[[], None]) -> None:
        self.shelves = Shelves()
        self._pool, self._loop, self._changed = pool, pool.loop, changed
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        # The replicas that have said that their requests' ids do not name their models.
        self._unwilling: set[Hashable] = set()
        self._unheard: set[Hashable] = set()
        self._all_heard = asyncio.Event()
        self._wanted_at = self._woke_at = -math.inf

    async def is_placing(self) -> bool:
        """Whether requests are to be placed by their model ids. It is asked for each."""
        now = self._loop.time()
        was_idle, self._wanted_at = now - self._wanted_at > _IDLE_S, now
        if was_idle:
            self._woke_at = now
            self.follow_replicas()
        if self._unheard and (left_s := self._woke_at + _PATIENCE_S - now) > 0:
            await asyncio.wait([waiting := self._spawn(self._all_heard.wait())], timeout=left_s)
            waiting.cancel()
        return len(self._unheard) < len(self._tasks) and not self._unwilling

    def keep_awake(self) -> None:
        self._wanted_at = self._loop.time()

    def follow_replicas(self) -> None:
        replicas, shelves = self._pool.replicas, self.shelves
        for key in shelves.by_key.keys() - replicas.keys():
            self._stop(key)
        if self._loop.time() - self._wanted_at <= _IDLE_S:
            for key in replicas.keys() - self._tasks.keys():
                self._unheard.add(key)
                self._all_heard.clear()
                self._tasks[key] = self._spawn(self._watch(shelves.add(replicas[key])))

    def close(self) -> None:
        self._wanted_at = -math.inf
        for key in list(self._tasks):
            self._stop(key)

    def _spawn(self, work: object) -> asyncio.Task[None]:
        task: asyncio.Task[None] = Context().run(self._loop.create_task, work)  # type: ignore[arg-type]
        return task

    def _stop(self, key: Hashable) -> None:
        self._tasks.pop(key).cancel()
        self.shelves.drop(key)
        self._unwilling.discard(key)
        self._heard(key)

    def _heard(self, key: Hashable) -> None:
        self._unheard.discard(key)
        if not self._unheard:
            self._all_heard.set()
        self._changed()

    async def _watch(self, shelf: Shelf) -> None:
        key, seen = shelf.replica.key, None
        while self._loop.time() - self._wanted_at <= _IDLE_S:
            asked_at = self._loop.time()
            try:
                answer = await shelf.replica.link.say(protocol.MODELS, seen)
            except NotUnderstood:
                answer = None
            except Exception:
                # The router has its own ways to learn that a replica cannot be reached.
                await asyncio.sleep(_PATIENCE_S)
                continue
            if answer:
                seen, models, *rest = answer
                held = {model: Held(*each) for model, each in models.items()}
                self.shelves.reported(shelf, ModelReport(held, *rest), self._loop.time())
            (self._unwilling.discard if answer else self._unwilling.add)(key)
            self._heard(key)
            gap_s = _SHORTEST_GAP_S if answer else _AGAIN_S
            await asyncio.sleep(asked_at + gap_s - self._loop.time())
        self.close()
