"""The actor calls that carry bundles.

No method can be added to a running actor. So a bundle is a call of `handle_request_streaming` for
a reserved method name, and the other messages are calls of `reserve_slot` with a tuple where Ray
expects request metadata. A replica without the plugin raises on either before it runs anything.
"""

import pickle
import uuid
from collections.abc import AsyncIterator, Hashable
from typing import Any

from ray._raylet import async_task_id  # type: ignore[attr-defined]
from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve._private.common import RequestMetadata
from ray.serve._private.replica_result import ActorReplicaResult

from serve_ext._transport import wire
from serve_ext._transport.adapter import errors
from serve_ext._transport.sender import NotUnderstood


class ActorLink:
    """Sends one router's bundles and messages to one replica's actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._name = uuid.uuid4().hex
        self._method = actor.handle_request_streaming.options(num_returns="streaming")
        self._metadata = pickle.dumps(RequestMetadata("", "", wire.TOKEN, is_streaming=True))

    async def greet(self) -> bool | None:
        try:
            return await self._say(wire.GREET, []) is True
        except RayTaskError:
            return False
        except RayError:
            return None

    async def send(self, bundle: list[tuple[int, Any]], parent: Hashable) -> AsyncIterator[Any]:
        async_task_id.set(parent)
        objects = self._method.remote(self._metadata, pickle.dumps((self._name, bundle)))
        async_task_id.set(None)
        bundle.clear()
        first = await anext(objects)
        try:
            await first
        except RayTaskError as error:
            if not errors.is_cancellation(error):
                raise NotUnderstood from error
        yield first
        async for each in objects:
            yield each

    def cancel(self, numbers: list[int]) -> None:
        # Its outcome is read, or Ray would print it as unhandled if the replica has died.
        self._say(wire.CANCEL, numbers).future()

    async def take_over(self, number: int, metadata: Any) -> Any:
        """Ray's own result for the request, or None if that is on its way in a group."""
        method = self._actor.handle_request_with_rejection.options(num_returns="streaming")
        objects = method.remote(self._metadata, self._name, number)
        result = ActorReplicaResult(objects, metadata, with_rejection=True)
        return result if (await result.get_rejection_response()).accepted else None

    def fetch(self, key: int) -> Any:
        return self._say(wire.FETCH, [key])

    error_of = staticmethod(errors.unpack)

    def cancellation(self) -> BaseException:
        error: BaseException = TaskCancelledError()
        return error

    def _say(self, verb: str, numbers: list[int]) -> Any:
        return self._actor.reserve_slot.remote((verb, self._name, numbers), wire.TOKEN)
