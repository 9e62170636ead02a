"""A router's connection to one replica, over which it asks how busy that replica is."""

from typing import Any

from ray.exceptions import RayTaskError

from serve_ext._core import protocol
from serve_ext._core.protocol import LoadReport
from serve_ext._routing.pool import NotUnderstood


class ReplicaLink:
    """Sends a router's questions to one replica's actor."""

    def __init__(self, running_replica: Any, router: str) -> None:
        self._replica, self._router = running_replica, router
        self.actor_id: object = running_replica.actor_id
        self.has_waitlist: bool = not running_replica.is_cross_language

    async def probe(self, deadline_s: float) -> int:
        return int(await self._replica.get_queue_len(deadline_s=deadline_s))

    async def ask(self, wants: int, unused: int) -> LoadReport:
        return LoadReport(*await self.say(protocol.ASK, wants, unused))

    async def say(self, verb: str, *details: object) -> Any:
        if self._replica.is_cross_language:
            raise NotUnderstood
        try:
            return await self.tell(verb, *details)
        except RayTaskError as error:
            raise NotUnderstood from error

    def tell(self, verb: str, *details: object) -> Any:
        message = verb, self._router, *details
        return self._replica._actor_handle.reserve_slot.remote(message, protocol.TOKEN)
