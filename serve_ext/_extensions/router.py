"""Routing that wakes when a slot frees, learns its deadlines and takes turns."""

from serve_ext._hooks import Extension, Hook
from serve_ext._ray import line, replay, router, targets

EXTENSION = Extension(
    hooks=(
        Hook(targets.REQUEST_ROUTER, router.request_router),
        Hook(targets.ROUTER_CONFIGURED, router.configure),
        Hook(targets.BODY_FETCHED, replay.fetch),
        Hook(targets.MESSAGE_FETCHED, replay.fetch_message),
        Hook(targets.REPLICA_STARTED, line.open_line),
        Hook(targets.REPLICA_RECONFIGURED, line.reconfigure),
        Hook(targets.REPLICA_RESERVES, line.answer),
        Hook(targets.REPLICA_ADMITS, line.admit),
        Hook(targets.REPLICA_COUNTS, line.count),
    ),
    needs=(*targets.ROUTER_INTERNALS, *targets.LINE_INTERNALS),
    requires=("propagation",),
    on_deactivate=router.detach_all,
)
