"""Carries the plugin from where an app is built to its controller, routers and replicas."""

import pickle
from typing import Any

from serve_ext import _imports, _registry
from serve_ext._ray import marker, stored_options
from serve_ext._ray.built_app import deployments_of
from serve_ext.extension import contained


def mark_app(app: Any) -> None:
    if _imports.asked_for():
        for deployment in deployments_of(app):
            marker.mark(deployment._deployment_config, _registry.active_names())
            reach_replicas(deployment)


def validate_app(wrapped: Any, app: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    for deployment in deployments_of(app):
        if marker.is_marked(deployment._deployment_config):
            stored_options.validate(deployment)


def reach_replicas(deployment: Any) -> None:
    if marker.is_marked(deployment._deployment_config):
        config = deployment._replica_config
        config.serialized_deployment_def = marker.with_loader(config.serialized_deployment_def)


def reach_controller(wrapped: Any, config: Any, args: Any, kwargs: Any) -> Any:
    proto = wrapped(*args, **kwargs)
    with contained("adding a loader to a config"):
        if marker.is_marked(config):
            section = proto.request_router_config
            pickled = section.request_router_kwargs or pickle.dumps({})
            section.request_router_kwargs = marker.with_loader(pickled)
    return proto


def reach_routers(info: Any) -> None:
    if marker.is_marked(info.deployment_config):
        marker.arm(info.deployment_config)


def copy_metadata(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`dispatch` and `broadcast` copy metadata field by field, which would drop our attributes."""
    copied = wrapped(*args, **kwargs)
    with contained("copying a request's metadata"):
        ours = {
            name: value for name, value in vars(args[0]).items() if name.startswith("_serve_ext")
        }
        vars(copied).update(ours)
    return copied
