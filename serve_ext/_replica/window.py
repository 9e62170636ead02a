"""Keeps a replica to its window, where we sized its limit."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol

from serve_ext import _clock
from serve_ext._core.protocol import WindowReport
from serve_ext._core.stats import STATS, Family
from serve_ext._replica.handler_loop import HandlerLoop
from serve_ext._replica.served import Admitted, Served
from serve_ext._replica.window_policy import Bound, Need, WindowPolicy

_GIVE_BACK_AFTER_S = 0.25
# After a refusal, routers are told for this long that any request may need one more model.
_CROWDED_S = 2.0


class Slots(Protocol):
    """The replica's slots, of which the window opens some."""

    def held(self) -> int: ...

    def wake(self) -> None:
        """Let waiting requests in, as more slots are open. Any thread may call this."""


class Window:
    """The slots that a replica has open now, beneath its limit. Any thread may update it."""

    def __init__(
        self,
        slots: Slots,
        stock_limit: int,
        most_models: int | None,
    ) -> None:
        self.stock_limit = stock_limit
        # The deployments that this one was sized for.
        self.followed: Collection[str] = ()
        self._slots = slots
        self._handler_loop: HandlerLoop | None = None
        self._threads_counted_s = 0.0
        self.policy = WindowPolicy(stock_limit, stock_limit)
        self._bound = self.policy.bound()
        self._models = ModelsInUse(most_models) if most_models else None
        self._admitted: set[Served] = set()
        # How many requests each callee admits, and whether that is about to grow.
        self._callees: dict[str, tuple[int, bool]] = {}
        self._has_served = False
        self._gauges, self._shown = Family("serve_ext_window", "bound"), Bound(0, "")
        self._watch = STATS.watch("window", self._describe)

    def configure(self, limit: int, followed: Collection[str]) -> None:
        self.policy.limit, self.followed = limit, followed
        self._follow()

    def bound_by(self, timeouts: Mapping[str, float]) -> None:
        """Serve's settings that bound how long admitted work may take, by name."""
        self.policy.timeouts = timeouts

    def close(self, limit: int) -> None:
        self._watch.read = None
        self._show(Bound(limit, "ceiling"))

    def size(self) -> int:
        return self._current().requests

    def report(self, ongoing: int) -> WindowReport:
        callees = (self._callees.get(name) for name in self.followed)
        # Until its first request ends, it cannot know.
        is_growing = self.policy.is_growing or not self._has_served
        return WindowReport(ongoing, self.size(), is_growing or any(c and c[1] for c in callees))

    # A request's steps.

    def has_room_for(self, model: str, can_go_elsewhere: bool) -> bool:
        """Asked for each request that is within the window."""
        models, held = self._models, self._slots.held()
        # One that cannot go elsewhere waits for a slot, in a queue that knows no model ids.
        if models and not (
            can_go_elsewhere and (held < self.stock_limit or models.fits(model, held))
        ):
            models.crowd(_clock.now())
            return not can_go_elsewhere
        return True

    def weigh(self, payload_bytes: float, is_an_argument: bool = False) -> None:
        if self.policy.note_payload(payload_bytes, is_an_argument):
            self._refresh()

    def enter(self, request: Served, model: str) -> None:
        request.admitted = Admitted(self._slots.held())
        self.policy.note_request()
        self._admitted.add(request)
        if self._models:
            self._models.start(model)

    def handler_loop(self) -> HandlerLoop:
        """Returns what starts and times handlers.

        It must be called on the loop of the user's code.
        """
        self._handler_loop = self._handler_loop or HandlerLoop()
        return self._handler_loop

    def leave(self, request: Served, model: str) -> None:
        self._admitted.discard(request)
        self._has_served = True
        if self._models:
            self._models.end(model)
        if (loop := self._handler_loop) and request.admitted and request.phase == "started":
            threads_s = loop.threads_s - self._threads_counted_s
            self._threads_counted_s += threads_s
            if self.policy.note_time_outside(request.admitted.loop_s + threads_s):
                self._refresh()

    def ended(self, request: Served, has_failed: bool) -> None:
        # Failures in a batch are weighed by the batch, as they all have one cause.
        if not (admitted := request.admitted) or admitted.has_failed_elsewhere:
            return
        if self.policy.note_outcome(admitted.held, has_failed):
            self._refresh()

    async def drain(self) -> None:
        """Requests that still wait to start might not end in time, so they go to other replicas."""
        while True:
            await asyncio.sleep(_GIVE_BACK_AFTER_S)
            for request in list(self._admitted):
                bundle, is_due = request.bundle, _clock.now() - request.since > _GIVE_BACK_AFTER_S
                if bundle and bundle.may_return() and is_due and request.advance("returned"):
                    bundle.give_back()

    # What batch queues and routers report.

    def is_full(self) -> bool:
        """Some of those that it admits may be on their way in or out."""
        return self._slots.held() >= (size := self.size()) - size // self.stock_limit

    def learned(self, function: Hashable, need: Need) -> None:
        """A batch of that function has ended, and this is what the function needs now."""
        self.policy.learn(function, need)
        self._refresh()

    def note_list(self, items: float) -> None:
        self.policy.note_list(items)
        self._refresh()

    def callee_changed(self, deployment: str, admits: int, is_growing: bool) -> None:
        self._callees[deployment] = admits, is_growing
        self._follow()

    def _current(self) -> Bound:
        if self._models:
            most = max(self.stock_limit, self._models.most_requests(_clock.now()))
            if most < self._bound.requests:
                return Bound(int(most), "max_num_models_per_replica")
        return self._bound

    def _follow(self) -> None:
        total = sum(self._callees[name][0] for name in self.followed if name in self._callees)
        self.policy.downstream = total if self.followed else None
        self._refresh()

    def _refresh(self) -> None:
        before, self._bound = self._bound, self.policy.bound()
        self._show(self._current())
        if self._bound.requests > before.requests:
            self._slots.wake()

    def _show(self, bound: Bound) -> None:
        """There is a series for each thing that has bounded the window. All but one read 0."""
        shown, self._shown = self._shown, bound
        if shown.reason not in ("", bound.reason):
            self._gauges[shown.reason,].set(0)
        self._gauges[bound.reason,].set(bound.requests)

    def _describe(self) -> dict[str, Any]:
        bound = self._current()
        return {"value": bound.requests, "bounded_by": bound.reason}


class ModelsInUse:
    """Keeps the multiplexed models that admitted requests use within the number that fit."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._requests: Counter[str] = Counter()
        self._started = 0
        self._crowded_until = -math.inf

    def start(self, model: str) -> None:
        self._started += 1
        if model:
            self._requests[model] += 1

    def end(self, model: str) -> None:
        self._started -= 1
        self._requests -= Counter([model])

    def fits(self, model: str, admitted: int) -> bool:
        """Of the `admitted` requests, those that have not started may each need a model too."""
        unknown = max(0, admitted - self._started)
        return not model or model in self._requests or len(self._requests) + unknown < self._most

    def crowd(self, now: float) -> None:
        self._crowded_until = now + _CROWDED_S

    def most_requests(self, now: float) -> float:
        if now >= self._crowded_until:
            return math.inf
        return self._started + self._most - len(self._requests)
