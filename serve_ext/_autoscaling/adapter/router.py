"""Counts every request that a router is offered, before it can be refused."""

from typing import Any

from serve_ext._ray import load
from serve_ext.extension import contained, is_marked


def offer(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    with contained("counting a router's requests"):
        if is_marked(manager, "autoscaling"):
            tally = load.tallies[manager._deployment_id]
            tally.requests += 1
            vars(args[0] if args else kwargs["request_meta"])[load.OFFERED] = tally
    return wrapped(*args, **kwargs)
