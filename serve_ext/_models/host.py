"""A replica's side of placing models, on Ray's event loop: its reports, and its last free slot."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

from serve_ext import _clock
from serve_ext._core.averages import Recent
from serve_ext._core.protocol import READY, ModelReport
from serve_ext._core.stats import STATS, Family
from serve_ext._models.cache import ModelCache
from serve_ext._models.loads import Holder
from serve_ext._models.view import NOTHING_KNOWN
from serve_ext._replica.served import Served

# A router's question is answered after this long, as the models' rates change all the time.
_REPORTED_EVERY_S = 0.5
# A request whose model is not loaded is taken to be about to wait for it, for this long.
_ASKS_WITHIN_S = 0.1
_LOOK_AGAIN_S = 0.02
_MOST_SHOWN = 64


class Use(Holder):
    """A request, as a holder of models."""

    def __init__(self, model: str, now: float) -> None:
        super().__init__()
        # The id that it came with, and whether it has asked for the model of that id.
        self.model, self.has_asked = model, False
        # Whether it has a slot, since when, and whether it has asked for any model at all.
        self.is_admitted, self.since, self.has_called = False, now, False


class ModelHost:
    """All the caches of one replica. There is one for each object that has a multiplexed loader."""

    def __init__(self, places: float | None, users_loop: asyncio.AbstractEventLoop) -> None:
        """`places` is None if its code was not seen to have such a loader."""
        self.caches: list[ModelCache] = []
        self.users_loop, self._loop = users_loop, asyncio.get_running_loop()
        self._places, self._version, self._changed = places, 0, asyncio.Event()
        self._uses: dict[Served, Use] = {}
        self._by_id = Recent(memory=32)
        self._waited = Recent()
        self._requests = Family("serve_ext_model_requests", "outcome")
        self._wait_ms = STATS.series("serve_ext_model_wait_ms")
        self.loads = Family("serve_ext_model_loads", "outcome")
        self._watch = STATS.watch("models", self._describe)

    # Requests.

    def has_room_for(self, model: str, limit: int) -> bool:
        """Requests that wait for a load never take the last slot."""
        if limit < 2 or any(cache.is_at_hand(model) for cache in self.caches):
            return True
        since = _clock.now() - _ASKS_WITHIN_S
        cold = sum(bool(use.waits) or self._will_wait(use, since) for use in self._uses.values())
        return cold < limit - 1 or not self.is_multiplexed()

    async def until_room_for(self, model: str, limit: Callable[[], int]) -> None:
        """For a request that cannot go elsewhere. It waits outside the slots."""
        while not self.has_room_for(model, limit()):
            await asyncio.sleep(_LOOK_AGAIN_S)

    def _will_wait(self, use: Use, since: float) -> bool:
        is_new = use.model and not use.has_asked and (use.since > since or not use.is_admitted)
        return bool(is_new and not any(cache.is_at_hand(use.model) for cache in self.caches))

    def enter(self, request: Served, model: str) -> None:
        self._uses[request] = Use(model, _clock.now())

    def admitted(self, request: Served) -> None:
        use = self._uses[request]
        use.is_admitted, use.since = True, _clock.now()

    def use_of(self, request: Served | None) -> Use | None:
        """None once the request has ended. Any thread may ask."""
        return self._uses.get(request) if request else None

    def leave(self, request: Served) -> None:
        if not (use := self._uses.pop(request, None)):
            return
        if use.model:
            self._by_id.add(use.has_asked)
        use.has_ended = True
        if self.users_loop is self._loop:
            use.end()
        elif use.has_called:
            with suppress(RuntimeError):  # The loop has closed.
                self.users_loop.call_soon_threadsafe(use.end, context=Context())

    def count(self, wait_s: float | None) -> None:
        """A request has been given a model: after that wait, or at once."""
        self._waited.add(wait_s is not None)
        self._requests["at_hand" if wait_s is None else "waited",].add()
        if wait_s is not None:
            self._wait_ms.add(1000 * wait_s)

    # Reports.

    def is_multiplexed(self) -> bool:
        return bool(self.caches or self._places)

    def changed(self) -> None:
        """Any thread may call this."""

        def tell() -> None:
            self._version += 1
            self._changed.set()
            self._changed = asyncio.Event()

        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(tell, context=Context())

    async def answer(self, seen: int | None) -> tuple[Any, ...] | None:
        """The report as plain data, once it is news. None if ids do not say what is loaded here."""
        if seen == self._version:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _REPORTED_EVERY_S)
        goes_by_id = self._by_id.count < 8 or self._by_id.mean > 0.5
        if not (self.is_multiplexed() and goes_by_id):
            return None
        models, *rest = self._report()
        return self._version, {model: tuple(held) for model, held in models.items()}, *rest

    def _report(self) -> ModelReport:
        """Of several caches, the first is taken to be the one whose models requests name."""
        if self.caches:
            return self.caches[0].report()
        return NOTHING_KNOWN._replace(free=self._places or math.inf)

    def _describe(self) -> dict[str, Any] | None:
        if not self.caches:
            return None
        cache, now, report = self.caches[0], _clock.now(), self._report()
        rates = {m: each.rate(now) for m, each in list(cache.demands.by_model.items())}
        loaded = [model for model, held in report.models.items() if held.state == READY]
        loaded.sort(key=lambda model: rates.get(model, 0), reverse=True)
        most = cache.store.most_models
        return {
            "requests": self._waited.count,
            "waited_share": self._waited.mean,
            "load_s": report.load_s,
            "count": len(loaded),
            "places": None if most == math.inf else most,
            "free_places": None if report.free == math.inf else max(0, int(report.free)),
            "busy": sum(held.busy for held in report.models.values()),
            "loaded": {model: rates.get(model, 0) for model in loaded[:_MOST_SHOWN]},
        }
