"""What a request router's class leaves to Ray's own code, and what it does itself."""

from collections.abc import Callable
from typing import Any

_DEFAULT = "PowerOfTwoChoicesRequestRouter"
# These of Ray's classes choose a replica without looking at the request's arguments.
_BLIND = (_DEFAULT, "ConsistentHashRouter", "RoundRobinRouter")
# Our queue stands in for these methods, as Ray's own classes define them.
_REPLACED = {
    "_choose_replicas_with_backoff": ("RequestRouter",),
    "_fulfill_next_pending_request": ("RequestRouter", "FIFOMixin"),
    "_fulfill_pending_requests": ("RequestRouter", "ConsistentHashRouter"),
    "_get_next_pending_request_to_route": ("RequestRouter",),
    "_select_from_candidate_replicas": ("RequestRouter",),
}


class RouterClass:
    """The facts about a router's class that decide how much of its work we can do."""

    def __init__(self, router: Any) -> None:
        kind: Any = type(router)
        self._kind = kind
        # A subclass that chooses as the default class does may still listen to Ray's callbacks.
        is_the_default = kind.__name__ == _DEFAULT and kind.__module__.startswith("ray.")
        self.custom_name = None if is_the_default else kind.__name__
        self.chooses_as_default = self._owner_of("choose_replicas") == _DEFAULT
        self.ignores_arguments = self._owner_of("choose_replicas") in _BLIND
        self.is_fifo = self._owner_of("_fulfill_next_pending_request") == "FIFOMixin"
        self.has_own_queue = self._owner_of("_choose_replica_for_request") != "RequestRouter"

    def replaced_method(self) -> str | None:
        """A method of Ray's queue that the class has its own version of, which ours would skip."""
        replaced = (name for name, rays in _REPLACED.items() if self._owner_of(name) not in rays)
        return next(replaced, None)

    def counting(self, waiting: Callable[[], int]) -> Any:
        """A subclass whose `num_pending_requests` includes the requests in our queue."""

        def in_rays_queue(router: Any) -> int:
            return len(router._pending_requests_to_fulfill)

        members = {
            "__module__": self._kind.__module__,
            "num_pending_requests": property(lambda router: in_rays_queue(router) + waiting()),
            "target_num_routing_tasks": property(
                lambda router: min(in_rays_queue(router), router.max_num_routing_tasks)
            ),
        }
        return type(self._kind)(self._kind.__name__, (self._kind,), members)

    def _owner_of(self, method: str) -> str:
        # Classes are compared by name, as one that was pickled by value fails `isinstance`.
        return next(str(cls.__name__) for cls in self._kind.__mro__ if method in vars(cls))
