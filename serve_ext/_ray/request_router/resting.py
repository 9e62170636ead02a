"""Lets a router rest while it has nothing to do: requests then take Ray's own path.

It rests once many handle calls in a row have had no terms and have found the replicas lightly
loaded, by Ray's own count. The first request that is otherwise wakes it.
"""

import math
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from serve_ext._hooks import Wrapper, wrap
from serve_ext._ray.metadata import has_request
from serve_ext._ray.request_router.news import ReplicaNews

_QUIET_IN_A_ROW = 64
# Of more replicas than this, a sample stands for all.
_LOOKED_AT = 4
# Ejection still sees a request this often. One failure is enough to wake the router.
_WATCHED_EVERY_S = 0.05


class Rest:
    """Whether one router rests. It takes the wrappers that count each request on and off."""

    def __init__(self, router: Any, news: ReplicaNews, is_busy: Callable[[], object]) -> None:
        """`is_busy` says whether the router has waiting requests or lists under way."""
        self.is_on = False
        # Whether the deployment's options allow it, and from how many requests bundles would pay.
        self.is_allowed = False
        self.crowd: Callable[[Any], float] = lambda meta: math.inf
        self._router, self._news, self._is_busy = router, news, is_busy
        self._wrappers: dict[str, Wrapper] = {}
        self._undo = ExitStack()
        self._quiet, self._watch_after = 0, -math.inf

    def attach(self, wrappers: dict[str, Wrapper]) -> None:
        self._wrappers = wrappers
        for name, wrapper in wrappers.items():
            self._undo.callback(wrap(self._router, name, wrapper))

    def detach(self) -> None:
        self.is_on = self.is_allowed = False
        self._undo.close()

    def lets_pass(self, meta: Any) -> bool:
        """Whether this request is to take Ray's path. If not, the router is awake."""
        if not (self.is_allowed and self._is_quiet(meta)):
            self.wake()
            return False
        if not self.is_on:
            self._quiet += 1
            if self._quiet >= _QUIET_IN_A_ROW and not self._is_busy():
                self.is_on = True
                self._undo.close()
        return self.is_on

    def wants_to_watch(self) -> bool:
        if len(self._router._replicas_list) < 2:
            return False
        if is_due := (now := self._news.pool.loop.time()) >= self._watch_after:
            self._watch_after = now + _WATCHED_EVERY_S
        return is_due

    def wake(self) -> None:
        """Our view of the replicas starts again from Ray's counts."""
        self._quiet = 0
        if self.is_on:
            self.is_on, pool = False, self._news.pool
            self.attach(self._wrappers)
            for key, replica in pool.replicas.items():
                replica.start_again(self._router.replica_queue_len_cache.get(key), pool.loop.time())
                pool.reindex(replica)

    def _is_quiet(self, meta: Any) -> bool:
        """A request from the proxy never is, as its body may have to be read twice."""
        if has_request(meta) or meta.multiplexed_model_id or meta.session_id:
            return False
        if meta.is_http_request or meta.is_grpc_request or self._news.ejector.has_doubts():
            return False
        router = self._router
        replicas, counts = router._replicas_list, router.replica_queue_len_cache
        if len(replicas) > 1 and not meta._by_reference:
            # Over gRPC a replica's count comes with its answer, and is then too high. Ray's own
            # path would go on shunning that replica.
            return False
        if len(replicas) > _LOOKED_AT:
            replicas = random.sample(replicas, _LOOKED_AT)
        unsent, crowd = len(router._pending_requests_to_fulfill), self.crowd(meta)
        for each in replicas:
            held = counts.get(each.replica_id)
            if held is None or held + unsent >= min(each.max_ongoing_requests, crowd):
                return False
        return bool(replicas)
