"""Gives Ray's own probes the deadline of the options, in a router that does not have our queue.

Ray still throws a late answer away, and learns nothing from the answers' times.
"""

from typing import Any

from serve_ext._core.settings import DeadlineSettings
from serve_ext._hooks import argument, wrap
from serve_ext._log import contained

# By then any multiplier that grows at all has reached `max_s`, and a larger power could overflow.
_MOST_MISSES = 30


class RaysProbes:
    """The wrapper on one request router's probing."""

    def __init__(self, router: Any, options: DeadlineSettings) -> None:
        self._router = router
        self._rays = router.queue_len_response_deadline_s, router.max_queue_len_response_deadline_s
        self._options = options.over(*self._rays)
        self._unwrap = wrap(router, "_probe_queue_lens", self._probe)

    def detach(self) -> None:
        self._unwrap()
        self._set(*self._rays)

    async def _probe(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with contained("setting a probe's deadline"):
            options, misses = self._options, argument(args, kwargs, 1, "backoff_index")
            grown_s = options.initial_s * options.multiplier ** min(misses, _MOST_MISSES)
            # Ray doubles the first up to the second, before it first suspends.
            self._set(deadline_s := min(grown_s, options.max_s), deadline_s)
        return await wrapped(*args, **kwargs)

    def _set(self, initial_s: float, max_s: float) -> None:
        self._router.queue_len_response_deadline_s = initial_s
        self._router.max_queue_len_response_deadline_s = max_s
