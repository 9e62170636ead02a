"""Both ends of the wire by which routers wait in a replica's line.

No method can be added to a running actor, so the question travels as a call of `reserve_slot`
with a tuple where Ray expects request metadata. A replica without the plugin raises on that
tuple before it reserves anything. During an upgrade the two ends may be different releases, so
a change to the tuples needs a new token.
"""

from typing import Any

from ray.exceptions import RayTaskError

from serve_ext import _log
from serve_ext._hooks import wrap
from serve_ext._policy.turns import STOCK, Turn
from serve_ext._ray import marker
from serve_ext._routing.board import NoLine
from serve_ext._routing.line import Line

_TOKEN = "serve_ext:line:1"
# On a request's metadata: which router sent it.
ROUTER_TAG = "_serve_ext_router"
# On Ray's Replica.
_LINE = "_serve_ext_line"
_ADMITTING = "_serve_ext_admitting"


class ReplicaLink:
    def __init__(self, running_replica: Any, router: str) -> None:
        self._replica = running_replica
        self._router = router
        self.keeps_line: bool = not running_replica.is_cross_language

    async def probe(self, deadline_s: float) -> int:
        return int(await self._replica.get_queue_len(deadline_s=deadline_s))

    async def ask(self, wants: int, unused: int) -> Turn:
        question = (self._router, wants, unused)
        try:
            return Turn(*await self._replica._actor_handle.reserve_slot.remote(question, _TOKEN))
        except RayTaskError as error:
            raise NoLine from error


async def open_line(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    with _log.contained("opening a replica's line"):
        if _LINE not in vars(replica) and marker.is_marked(replica._deployment_config, "router"):
            slots = replica._semaphore
            line = Line(
                ongoing=lambda: slots._value,
                limit=lambda: 0 if replica._quiescing else replica.max_ongoing_requests,
            )

            def release(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
                wrapped(*args, **kwargs)
                with _log.contained("noting a free slot"):
                    line.slot_freed()

            wrap(slots, "release", release)
            vars(replica)[_LINE] = line
    return await wrapped(*args, **kwargs)


async def reconfigure(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    result = await wrapped(*args, **kwargs)
    if line := vars(replica).get(_LINE):
        # The limit may have risen.
        line.slot_freed()
    return result


async def answer(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    line = vars(replica).get(_LINE)
    if line and args[1:] == (_TOKEN,):
        # A plain tuple, as the class may have moved in the router's release.
        return tuple(await line.ask(*args[0]))
    return await wrapped(*args, **kwargs)


def admit(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    accepted = wrapped(*args, **kwargs)
    if line := vars(replica).get(_LINE):
        vars(replica)[_ADMITTING] = True
        with _log.contained("admitting a request"):
            return accepted and line.admits(getattr(args[0], ROUTER_TAG, STOCK))
    return accepted


def count(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    # Ray counts once after each admission, for its reply. Any other count is for a probe.
    if (line := vars(replica).get(_LINE)) and not vars(replica).pop(_ADMITTING, False):
        with _log.contained("noting a probe"):
            line.probed()
    return wrapped(*args, **kwargs)
