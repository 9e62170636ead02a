"""A router's connection to one replica, over which it asks how busy that replica is."""

from typing import Any

from ray.exceptions import RayTaskError

from serve_ext._core import protocol
from serve_ext._core.protocol import LoadReport
from serve_ext._routing.pool import NoWaitlist


class ReplicaLink:
    """Sends a router's questions to one replica's actor."""

    def __init__(self, running_replica: Any, router: str) -> None:
        self._replica, self._router = running_replica, router
        self.actor_id: object = running_replica.actor_id
        self.has_waitlist: bool = not running_replica.is_cross_language

    async def probe(self, deadline_s: float) -> int:
        return int(await self._replica.get_queue_len(deadline_s=deadline_s))

    async def ask(self, wants: int, unused: int) -> LoadReport:
        question, actor = (protocol.ASK, self._router, wants, unused), self._replica._actor_handle
        try:
            return LoadReport(*await actor.reserve_slot.remote(question, protocol.TOKEN))
        except RayTaskError as error:
            raise NoWaitlist from error
