"""Routing that wakes when a slot frees, learns its deadlines and takes turns."""

from serve_ext._ray.targets import (
    REPLICA_ADMITS,
    REPLICA_COUNTS,
    REPLICA_RECONFIGURED,
    REPLICA_RESERVES,
    REPLICA_STARTED,
)
from serve_ext._routing.adapter import attach, replay, targets, waitlist
from serve_ext.extension import Extension, Hook

EXTENSION = Extension(
    hooks=(
        Hook(targets.REQUEST_ROUTER, attach.request_router),
        Hook(targets.ROUTER_CONFIGURED, attach.configure),
        Hook(targets.BODY_FETCHED, replay.fetch),
        Hook(targets.MESSAGE_FETCHED, replay.fetch_message),
        Hook(REPLICA_STARTED, waitlist.open_waitlist),
        Hook(REPLICA_RECONFIGURED, waitlist.reconfigure),
        Hook(REPLICA_RESERVES, waitlist.answer),
        Hook(REPLICA_ADMITS, waitlist.admit),
        Hook(REPLICA_COUNTS, waitlist.count),
    ),
    needs=(*targets.ROUTER_INTERNALS, *targets.WAITLIST_INTERNALS),
    requires=("propagation",),
    on_deactivate=attach.detach_all,
)
