"""Both ends of the wire by which routers wait in a replica's waitlist.

No method can be added to a running actor, so the question travels as a call of `reserve_slot`
with a tuple where Ray expects request metadata. A replica without the plugin raises on that
tuple before it reserves anything. During an upgrade the two ends may be different releases, so
a change to the tuples needs a new token.
"""

from typing import Any

from ray.exceptions import RayTaskError

from serve_ext._hooks import wrap
from serve_ext._routing.policy.fair_share import STOCK, LoadReport
from serve_ext._routing.pool import NoWaitlist
from serve_ext._routing.waitlist import Waitlist
from serve_ext.extension import contained, is_marked

_TOKEN = "serve_ext:line:1"
# On a request's metadata: which router sent it.
ROUTER_TAG = "_serve_ext_router"
# On Ray's Replica.
_WAITLIST = "_serve_ext_line"
_ADMITTING = "_serve_ext_admitting"


class ReplicaLink:
    """Sends a router's questions to one replica's actor."""

    def __init__(self, running_replica: Any, router: str) -> None:
        self._replica = running_replica
        self._router = router
        self.has_waitlist: bool = not running_replica.is_cross_language

    async def probe(self, deadline_s: float) -> int:
        return int(await self._replica.get_queue_len(deadline_s=deadline_s))

    async def ask(self, wants: int, unused: int) -> LoadReport:
        question = (self._router, wants, unused)
        try:
            return LoadReport(
                *await self._replica._actor_handle.reserve_slot.remote(question, _TOKEN)
            )
        except RayTaskError as error:
            raise NoWaitlist from error


async def open_waitlist(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    with contained("opening a replica's waitlist"):
        if _WAITLIST not in vars(replica) and is_marked(replica, "router"):
            slots = replica._semaphore
            waitlist = Waitlist(
                # As in every count that routers get, the part that a window has closed is in use.
                ongoing=lambda: slots._value + replica.max_ongoing_requests - slots.get_max_value(),
                limit=lambda: 0 if replica._quiescing else replica.max_ongoing_requests,
            )

            def wake(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
                wrapped(*args, **kwargs)
                with contained("noting a free slot"):
                    waitlist.slot_freed()

            # Ray calls this when a request ends, and so does a window that has grown.
            wrap(slots, "_wake_up_next", wake)
            vars(replica)[_WAITLIST] = waitlist
    return await wrapped(*args, **kwargs)


async def reconfigure(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    result = await wrapped(*args, **kwargs)
    if waitlist := vars(replica).get(_WAITLIST):
        # The limit may have risen.
        waitlist.slot_freed()
    return result


async def answer(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    waitlist = vars(replica).get(_WAITLIST)
    if waitlist and args[1:] == (_TOKEN,):
        # A plain tuple, as the class may have moved in the router's release.
        return tuple(await waitlist.ask(*args[0]))
    return await wrapped(*args, **kwargs)


def admit(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    accepted = wrapped(*args, **kwargs)
    if waitlist := vars(replica).get(_WAITLIST):
        vars(replica)[_ADMITTING] = True
        with contained("admitting a request"):
            return accepted and waitlist.admits(getattr(args[0], ROUTER_TAG, STOCK))
    return accepted


def count(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    # Ray counts once after each admission, for its reply. Any other count is for a probe.
    if (waitlist := vars(replica).get(_WAITLIST)) and not vars(replica).pop(_ADMITTING, False):
        with contained("noting a probe"):
            waitlist.probed()
    return wrapped(*args, **kwargs)
