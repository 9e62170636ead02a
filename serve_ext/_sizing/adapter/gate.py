"""Makes a replica admit requests up to its window, by way of Ray's own semaphore."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Any

import wrapt
from ray.exceptions import RayError

from serve_ext import _log
from serve_ext._hooks import wrap
from serve_ext._permits import Permits
from serve_ext._ray import windows
from serve_ext._sizing.adapter import discovery, handlers
from serve_ext._sizing.adapter.black_box import BlackBox
from serve_ext._sizing.adapter.handlers import Admitted
from serve_ext._sizing.adapter.metrics import WindowMetric
from serve_ext._sizing.policy import payload
from serve_ext._sizing.policy.models import ModelsInUse
from serve_ext._sizing.policy.window import Bound, Sizes, Window, need_of
from serve_ext.extension import contained

_GIVE_BACK_AFTER_S = 0.25


class Gate:
    """The window of the replica in this process. Batches update it from their own threads."""

    def __init__(self, replica: Any, config: Any, note: dict[str, Any]) -> None:
        self._replica, self._slots = replica, replica._semaphore
        self._loop = asyncio.get_running_loop()
        self._metric = WindowMetric()
        self._window = Window(note["limit"], config.max_ongoing_requests)
        self.stock_limit: int = note["limit"]
        self.black_box = BlackBox(replica)
        self.permits: Permits | None = None
        self._admitted: set[Admitted] = set()
        self._has_named_the_limit = self._has_served = False
        self._bound = self._window.bound()
        self._timeouts: dict[str, float] = {}
        # How many requests each admits, and whether that is about to grow.
        self._callees: dict[str, tuple[int, bool]] = {}
        most = discovery.most_models(replica._user_callable_wrapper._deployment_def)
        self._models = ModelsInUse(most) if most else None
        # Whether the next count goes into a reply to one of our routers.
        self._packs_next_count = False
        self.configure(config, note)

        self._rays_limit, self._slots._get_value_fn = self._slots._get_value_fn, self.limit
        self._unwrap = wrap(self._slots, "_wake_up_next", self._fill_slots)
        self._asking = self._loop.create_task(self._ask_for_the_request_timeout())
        windows.followers.append(self._callee_changed)
        windows.sources.append(self._snapshot)

    def configure(self, config: Any, note: dict[str, Any]) -> None:
        self._window.ceiling = config.max_ongoing_requests
        timeouts = {name: s for name, s in self._timeouts.items() if name == "request_timeout_s"}
        for name in ("graceful_shutdown_timeout_s", "health_check_timeout_s"):
            timeouts[name] = getattr(config, name)
        if config.max_queued_requests != -1:
            # It is set to bound the wait, so admitted work may take little longer than on stock.
            timeouts["max_queued_requests"] = 0
        self._timeouts = timeouts
        # The first release's notes do not say which callees batch.
        self._followed = note.get("follows", note["calls"])
        self._follow()

    def close(self) -> None:
        """Give the replica its whole limit back."""
        self._slots._get_value_fn = self._rays_limit
        self._loop.call_soon_threadsafe(self._fill_slots, self._slots._wake_up_next, None, (), {})
        self._unwrap()
        self.black_box.close()
        if self.permits:
            self.permits.close()
        self._metric.show(Bound(self._replica.max_ongoing_requests, "ceiling"))
        windows.followers.remove(self._callee_changed)
        windows.sources.remove(self._snapshot)

    def limit(self) -> int:
        return self._current().requests

    # What the batch queue reports.

    def is_full(self) -> bool:
        """Some of those that it admits may be on their way in or out."""
        return bool(self._slots._value >= self.limit() - self.limit() // self.stock_limit)

    def learned(
        self, function: Hashable, name: str, sizes: Sizes, concurrency: int, unit: float
    ) -> float:
        window, safe = self._window, max(self.black_box.largest(name), sizes.stock)
        sizes.largest = int(min(sizes.largest, safe))
        need = need_of(sizes, sizes.ceiling, concurrency, window.floor, self._timeouts, unit)
        window.learn(function, need)
        self._refresh()
        return min(need.largest_batch, safe)

    def note_list(self, items: int) -> None:
        self._window.note_list(items)
        self._refresh()

    # What Ray's replica asks.

    def admits(self, metadata: Any) -> bool:
        """Called for each request that is within the window."""
        models, admitted = self._models, self._slots._value
        if not models:
            return True
        if metadata.is_direct_ingress:
            # It cannot be sent elsewhere, so it waits at the semaphore, which knows no model ids.
            models.crowd(time.monotonic())
        elif admitted >= self._window.floor and not models.fits(
            metadata.multiplexed_model_id, admitted
        ):
            models.crowd(time.monotonic())
            return False
        return True

    def will_reply_to(self, metadata: Any) -> None:
        self._packs_next_count = getattr(metadata, windows.READS_WINDOW, False)

    def count_to_report(self, ongoing: int) -> int:
        packs, self._packs_next_count = self._packs_next_count, False
        if packs:
            return windows.Load(ongoing, self.limit(), self._is_growing()).pack()
        # A replica that is draining waits for this same count to reach 0.
        closed = 0 if self._replica._shutting_down else self._window.ceiling - self.limit()
        return ongoing + closed

    def weigh_arguments(self, args: Any, kwargs: Any) -> None:
        self.weigh(sum(map(payload.bytes_of, (*args, *kwargs.values()))))

    def weigh(self, size: float) -> None:
        if self._window.note_payload(size):
            self._refresh()

    @asynccontextmanager
    async def while_running(self, slot: Any, metadata: Any) -> AsyncIterator[None]:
        async with slot:
            self._window.note_request()
            handlers.current.set(request := Admitted(self._permits_here, self._slots._value))
            self._admitted.add(request)
            if self._models:
                self._models.start(metadata.multiplexed_model_id)
            try:
                yield
            finally:
                self._admitted.remove(request)
                self._has_served = True
                if self._models:
                    self._models.end(metadata.multiplexed_model_id)

    def ended(self, request: Admitted, has_failed: bool) -> None:
        # Failures in a batch are weighed by the batch, as they all have one cause.
        if not request.place.was_failed and self._window.note_outcome(request.held, has_failed):
            self._refresh()

    def follows(self, app: str, deployment: str) -> bool:
        return deployment in self._followed and app == self._replica._deployment_id.app_name

    async def drain(self) -> None:
        """Requests that still wait to start might not end in time, so they go to other replicas."""
        self.black_box.close()
        while True:
            await asyncio.sleep(_GIVE_BACK_AFTER_S)
            for request in list(self._admitted):
                way, waited_s = request.give_back, time.monotonic() - request.since
                if (
                    way
                    and way.is_open()
                    and waited_s > _GIVE_BACK_AFTER_S
                    and request.decide("back")
                ):
                    way.send()

    # What the permits report.

    def held_back(self) -> None:
        if not self._has_named_the_limit:
            self._has_named_the_limit = True
            _log.info(
                f"{self._replica._deployment_id.name}: work outside batches is what holds it back. "
                f"As on stock Ray, {self.stock_limit} requests at a time may do such work. If more "
                f"are safe, set max_ongoing_requests={self._window.ceiling}."
            )

    def deadlocked(self) -> None:
        self._loop.call_soon_threadsafe(self._step_back)

    def _step_back(self) -> None:
        self._window.note_stall(self._slots._value)
        self._refresh()

    def _permits_here(self) -> Permits:
        self.permits = self.permits or Permits(self.stock_limit, self, handlers.is_users_work)
        return self.permits

    def _is_growing(self) -> bool:
        callees = (self._callees.get(name) for name in self._followed)
        # Until its first request ends, it cannot know.
        is_growing = self._window.is_growing or not self._has_served
        return is_growing or any(each and each[1] for each in callees)

    def _current(self) -> Bound:
        if (permits := self.permits) and permits.is_stalled():
            inside = permits.held + permits.away + self.stock_limit
            if inside < self._bound.requests:
                return Bound(inside, "work outside batches")
        if self._models:
            most = max(self._window.floor, self._models.most_requests(time.monotonic()))
            if most < self._bound.requests:
                return Bound(int(most), "max_num_models_per_replica")
        return self._bound

    def _refresh(self) -> None:
        before, self._bound = self._bound, self._window.bound()
        self._metric.show(self._current())
        if self._bound.requests > before.requests:
            self._loop.call_soon_threadsafe(lambda: self._slots._wake_up_next())

    def _fill_slots(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        """Ray lets one waiting request in for each that ends, so its limit could never move."""
        slots, before = self._slots, -1
        while before != slots._value < slots.get_max_value():
            before = slots._value
            wrapped()

    def _callee_changed(self, app: str, deployment: str, admits: int, is_growing: bool) -> None:
        if app == self._replica._deployment_id.app_name:
            self._callees[deployment] = admits, is_growing
            self._follow()

    def _follow(self) -> None:
        total = sum(self._callees[name][0] for name in self._followed if name in self._callees)
        self._window.downstream = total if self._followed else None
        self._refresh()

    async def _ask_for_the_request_timeout(self) -> None:
        controller = self._replica._controller_handle
        try:
            asked = controller.get_http_config.remote(), controller.get_grpc_config.remote()
            proxies = await asyncio.gather(*asked)
        except RayError:
            return  # The controller is restarting. The other bounds still hold.
        with contained("reading the request timeout"):
            seconds = min(
                (each.request_timeout_s or math.inf) if each else math.inf for each in proxies
            )
            if 0 < seconds < math.inf:
                self._timeouts = {**self._timeouts, "request_timeout_s": seconds}

    def _snapshot(self) -> dict[str, Any]:
        bound = self._current()
        return {"value": bound.requests, "bounded_by": bound.reason}


class WeighedReceive(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """ASGI's `receive`. It weighs the bytes that arrive, as a header can claim anything."""

    def __init__(self, receive: Any, gate: Gate) -> None:
        super().__init__(receive)
        self._self_gate, self._self_bytes = gate, 0

    async def __call__(self) -> Any:
        message = await self.__wrapped__()
        if message["type"] == "http.request":
            self._self_bytes += len(message.get("body", b""))
            if not message.get("more_body"):
                with contained("weighing a body"):
                    self._self_gate.weigh(self._self_bytes)
        return message
