"""The models of one replica. It runs on the event loop of the user's code.

A model is in use from when a request is given it until that request ends, and is not unloaded
meanwhile. A load that needs a place picks one model and closes it to new requests, so that the
place comes free however busy that model is.
"""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from serve_ext import _clock, _log
from serve_ext._core.protocol import LOADING, QUEUED, READY, Held, ModelReport
from serve_ext._core.settings import ModelSettings
from serve_ext._models.demand import Demands
from serve_ext._models.loads import Holder, Load

# The longest that a load waits for a place, once its turn has come.
LONGEST_WAIT_S = 60.0
# A load that waits for a place looks again after the time of a load, but no sooner than this.
_SHORTEST_PATIENCE_S = 0.005
# When a load fails, its other waiters try once more, together, after this long.
RETRY_AFTER_S = 0.25


class Store(Protocol):
    """Loads, keeps and unloads the models themselves."""

    # The loaded models, the least recently used first.
    models: Mapping[str, Any]
    most_models: float

    async def load(self, model: str) -> Any:
        """Call the user's loader. The result is not among `models` until it is given to `keep`."""

    def keep(self, model: str, loaded: Any) -> None: ...

    async def unload(self, model: str) -> None: ...

    def has_unloader(self, model: str) -> bool:
        """Whether unloading it runs code, after which it may be unfit for use."""

    def bytes_of(self, model: str, loaded: Any) -> float: ...

    def used(self, model: str) -> None: ...

    def changed(self) -> None:
        """The models that are loaded, or on their way, are others now."""

    def error(self, message: str) -> Exception: ...


class ModelCache:
    """Gives requests their models, and decides which to unload."""

    def __init__(self, store: Store, settings: ModelSettings) -> None:
        self.store, self.demands = store, Demands()
        self.loads: dict[str, Load] = {}
        self._loaders, self._most_bytes = settings.concurrent_loads, settings.max_bytes or math.inf
        self._turns, self._placing = asyncio.Semaphore(self._loaders), asyncio.Lock()
        # For each model that is in use: its holders, the oldest first, and since when.
        self._holders: dict[str, dict[Holder, float]] = {}
        # The model that takes no new holders, and what is set when that or any holder changes.
        self._closed: str | None = None
        self._reopened, self._stirred = asyncio.Event(), asyncio.Event()
        # The loads that have a place. One that was cancelled keeps it until its loader has ended.
        self._running: set[Load] = set()
        self._unloading: set[asyncio.Task[None]] = set()

    async def get(self, model: str, holder: Holder, copies: Mapping[str, float]) -> Any:
        """Returns the model, which is in use until `holder` ends."""
        self.demands.asked(model, self.store.models, _clock.now())
        while model == self._closed and holder not in self._holders.get(model, ()):
            with self._waiting(holder, None):
                await self._reopened.wait()
        if model in self.store.models and model not in self.loads:
            self._hold(model, holder)
            return self.store.models[model]
        load = self.loads.get(model) or self._start(model, copies)
        load.waiters[future := asyncio.get_running_loop().create_future()] = holder
        try:
            with self._waiting(holder, load):
                return await future
        finally:
            # As on stock, a load ends with the last request for it. That is what ends a hung one.
            if load.waiters.pop(future, None) and not load.waiters and load.task:
                self._forget(load)
                load.task.cancel()

    def is_at_hand(self, model: str) -> bool:
        return model in self.store.models and model != self._closed

    def report(self) -> ModelReport:
        """Any thread may ask."""
        now, demands, loads = _clock.now(), self.demands, self.loads.copy()
        load_s, started = demands.load_s.mean, [each.started_at for each in loads.values()]
        states = dict.fromkeys(list(self.store.models), READY)
        states.pop(self._closed or "", None)
        states |= {m: QUEUED if each.started_at is None else LOADING for m, each in loads.items()}
        models = {
            model: Held(state, demands.worth(model, now), seen.busy(now) if seen else 0.0)
            for model, state in states.items()
            for seen in [demands.by_model.get(model)]
        }
        free = self.store.most_models - len(models)
        if demands.most_bytes:
            unused = self._most_bytes - self._bytes_taken()
            free = min(free, unused / demands.most_bytes - started.count(None))
        ages = [now - each for each in started if each is not None]
        waiters = sum(len(each.waiters) for each in loads.values())
        return ModelReport(models, free, self._loaders, ages, waiters, load_s, demands.use_s.mean)

    # Holding.

    def _hold(self, model: str, holder: Holder) -> None:
        self.store.used(model)
        if not holder.has_ended and holder not in (holders := self._holders.setdefault(model, {})):
            holders[holder] = now = _clock.now()
            self.demands.of(model).used_by(len(holders), now)
            holder.releases.append(partial(self._release, model, holder))

    def _release(self, model: str, holder: Holder) -> None:
        holders, now = self._holders[model], _clock.now()
        self.demands.use_s.add(now - holders.pop(holder))
        self.demands.of(model).used_by(len(holders), now)
        if not holders:
            del self._holders[model]
        self._stirred.set()

    @contextmanager
    def _waiting(self, holder: Holder, load: Load | None) -> Iterator[None]:
        for each in holder, *holder.on_behalf_of:
            each.waits.append(load)
        self._stirred.set()
        try:
            yield
        finally:
            for each in holder, *holder.on_behalf_of:
                each.waits.remove(load)

    # Loading.

    def _start(self, model: str, copies: Mapping[str, float]) -> Load:
        load = self.loads[model] = Load(model, copies)
        # The loader sees the context of the first request, as it does on stock.
        load.task = asyncio.ensure_future(self._run(load))
        self.store.changed()
        return load

    async def _run(self, load: Load) -> None:
        try:
            try:
                await self._attempt(load)
            except Exception as error:
                # On stock, a load that fails by chance fails one request only.
                _fail(load, list(load.waiters)[:1], error)
                if not load.waiters:
                    raise
                await asyncio.sleep(RETRY_AFTER_S)
                await self._attempt(load)
        except BaseException as error:
            _fail(load, list(load.waiters), error)
            if self.loads.get(load.model) is load and not self.demands.of(load.model).load_s:
                # An id that names no model must not push real ones out of the history.
                del self.demands.by_model[load.model]
        finally:
            self._forget(load)

    async def _attempt(self, load: Load) -> None:
        store, model = self.store, load.model
        async with self._turns:
            try:
                async with self._placing:
                    await self._make_room(load)
                    load.started_at = started_at = _clock.now()
                    self._running.add(load)
                store.changed()
                loaded = await store.load(model)
                seconds = _clock.now() - started_at
                store.keep(model, loaded)
            finally:
                load.started_at = None
                self._running.discard(load)
                self._stirred.set()
            self.demands.loaded(model, seconds, await self._size_of(model, loaded))
            # Before the next load's turn, which might otherwise unload it unused.
            for future in [each for each in load.waiters if not each.done()]:
                self._hold(model, load.waiters.pop(future))
                future.set_result(loaded)
            load.task = None
            self._forget(load)
            await self._trim(model)

    async def _size_of(self, model: str, loaded: Any) -> float | None:
        if self._most_bytes == math.inf:
            return None
        try:
            if (size := self.store.bytes_of(model, loaded)) > self._most_bytes:
                raise self.store.error(
                    f"The model {model!r} takes {size:,.0f} bytes, and models.max_bytes is "
                    f"{self._most_bytes:,.0f}. Raise that."
                )
        except Exception:
            await self._unload(model)
            raise
        return size

    def _forget(self, load: Load) -> None:
        if self.loads.get(load.model) is load:
            del self.loads[load.model]
            self.store.changed()

    # Finding a place.

    async def _make_room(self, load: Load) -> None:
        load.bytes = self.demands.expected_bytes(load.model)
        give_up_at = _clock.now() + LONGEST_WAIT_S
        try:
            while self._unloading or not self._fits(load):
                self._stirred.clear()
                patience_s = max(self.demands.load_s.mean, _SHORTEST_PATIENCE_S)
                victim = None if self._unloading else self._victim(load, patience_s)
                self._close(victim)
                if victim and self._may_unload(victim, load, _clock.now() >= give_up_at):
                    await self._unload(victim)
                else:
                    with suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._stirred.wait(), patience_s)
        finally:
            self._close(None)

    def _fits(self, load: Load) -> bool:
        places = len(self.store.models) + len(self._running)
        is_within_bytes = not places or self._bytes_taken() + load.bytes <= self._most_bytes
        return places < self.store.most_models and is_within_bytes

    def _bytes_taken(self) -> float:
        demands = map(self.demands.by_model.get, list(self.store.models))
        loaded = sum(each.bytes or 0 for each in demands if each)
        return loaded + sum(each.bytes for each in self._running.copy())

    def _victim(self, load: Load, patience_s: float) -> str | None:
        """The model of least worth, among those that are likely to come free soon."""
        now = _clock.now()

        def held_s(model: str) -> float:
            """How long its oldest holder has had it, if that is long. It may well stay as long."""
            since = next(iter(self._holders.get(model, {}).values()), now)
            # The one that is closed stays so, unless another is clearly better.
            return (now - since > patience_s) * (now - since) / (1 + (model == self._closed))

        def rank(model: str) -> tuple[bool, float, float]:
            worth = load.copies.get(model, self.demands.worth(model, now))
            return self._has_a_blocked_holder(model), held_s(model), worth

        return min((m for m in self.store.models if m not in self.loads), key=rank, default=None)

    def _has_a_blocked_holder(self, model: str) -> bool:
        return any(holder.is_blocked() for holder in self._holders.get(model, ()))

    def _may_unload(self, victim: str, load: Load, is_overdue: bool) -> bool:
        if not (holders := self._holders.get(victim)):
            return True
        # The victim has a blocked holder only if every model has one.
        if all(holder.is_blocked() for holder in holders) and not self._running:
            _log.warn_once(
                "a model is unloaded while it is in use, as every model is held by a request that "
                "waits for another. Raise max_num_models_per_replica above the number of models "
                "that requests use together."
            )
            return True
        if is_overdue and self.store.has_unloader(victim):
            raise self.store.error(
                f"The model {load.model!r} found no place in {LONGEST_WAIT_S:g} s, as requests "
                "were using all the others. Raise max_num_models_per_replica, or add replicas."
            )
        # With no `__del__`, its holders lose nothing, and it is freed when the last one ends.
        return is_overdue

    def _close(self, model: str | None) -> None:
        if model != self._closed:
            self._closed = model
            self._reopened.set()
            self._reopened = asyncio.Event()
            self.store.changed()

    async def _unload(self, model: str) -> None:
        """It goes on if its caller is cancelled, and its place is taken until it is over."""

        def ended(task: asyncio.Task[None]) -> None:
            self._unloading.discard(task)
            self._stirred.set()
            self.store.changed()

        was_closed = self._closed
        self._unloading.add(task := asyncio.ensure_future(self.store.unload(model)))
        task.add_done_callback(ended)
        # The task takes the model out only in the next turn of the loop.
        self._close(model)
        try:
            await asyncio.shield(task)
        finally:
            self._close(None if was_closed == model else was_closed)

    async def _trim(self, newest: str) -> None:
        """A model may turn out to be larger than any before it."""
        while self._bytes_taken() > self._most_bytes:
            if not (idle := [m for m in self.store.models if m not in (newest, *self._holders)]):
                return
            await self._unload(min(idle, key=partial(self.demands.worth, now=_clock.now())))


def _fail(load: Load, futures: list[asyncio.Future[Any]], error: BaseException) -> None:
    for future in futures:
        del load.waiters[future]
        if future.done():
            continue
        if isinstance(error, Exception):
            future.set_exception(error)
        else:
            future.cancel()
