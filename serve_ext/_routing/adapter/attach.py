"""Attaches our routing to the routers of marked deployments, and takes it off again."""

from typing import Any
from weakref import WeakSet

from serve_ext import _log
from serve_ext._options import KEY
from serve_ext._ray import router as doctors_view
from serve_ext._routing.adapter.router import RouterAdapter, obstacle
from serve_ext.extension import contained, is_marked

# Attributes that we keep on Ray's AsyncioRouter.
_ADAPTER = "_serve_ext_adapter"
_FOLLOWED = "_serve_ext_followed_config"
_INCOMING = "_serve_ext_incoming_config"

_attached: WeakSet[Any] = WeakSet()


def configure(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Show `request_router` a new config before Ray has stored it anywhere."""
    vars(owner)[_INCOMING] = args[0] if args else kwargs.get("deployment_config")
    try:
        return wrapped(*args, **kwargs)
    finally:
        del vars(owner)[_INCOMING]


def request_router(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Runs several times per request, for stock apps too, so the usual path does very little.

    `configure` alone would not do: Ray binds that method before the first config imports us.
    """
    state = vars(owner)
    config = state.get(_INCOMING) or getattr(
        state.get("_metrics_manager"), "_deployment_config", None
    )
    if state.get("_request_router") is not None and state.get(_FOLLOWED) is config:
        return wrapped(*args, **kwargs)

    withheld = None
    with contained("preparing a router"):
        given = owner._request_router_kwargs
        if KEY in given:
            owner._request_router_kwargs = {key: given[key] for key in given if key != KEY}
        if owner._request_router is None and is_marked(config, "router"):
            # Until we are attached, or Ray's first probes would double ours.
            withheld, owner._running_replicas = owner._running_replicas, None
    try:
        router = wrapped(*args, **kwargs)
    finally:
        if withheld is not None:
            owner._running_replicas = withheld
    if router is not None:
        state[_FOLLOWED] = config
        with contained("attaching to a router"):
            _follow(owner, router, config)
        if withheld is not None:
            router._update_running_replicas(withheld)
    return router


def _follow(owner: Any, router: Any, config: Any) -> None:
    if not is_marked(config, "router"):
        _detach(owner)
        return
    if owner not in _attached:
        if reason := obstacle(router):
            _log.info(f"{owner.deployment_id} keeps Ray's routing here, because {reason}.")
            return
        vars(owner)[_ADAPTER] = RouterAdapter(
            router, owner._event_loop, owner._self_actor_id, owner._metrics_manager
        )
        _attached.add(owner)
    vars(owner)[_ADAPTER].configure(config)


def _detach(owner: Any) -> None:
    _attached.discard(owner)
    if adapter := vars(owner).pop(_ADAPTER, None):
        adapter.detach()


def detach_all() -> None:
    for owner in list(_attached):
        _detach(owner)
        vars(owner).pop(_FOLLOWED, None)


def _snapshot() -> list[dict[str, Any]]:
    return [vars(owner)[_ADAPTER].snapshot() for owner in list(_attached)]


doctors_view.sources.append(_snapshot)
