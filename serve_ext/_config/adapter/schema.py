"""Valid keys and values, taken from the installed Ray's own models. Imports nothing they name."""

import inspect
import json
import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

import pydantic
import ray
from ray.serve import config, schema
from ray.serve._private.config import ReplicaConfig
from ray.serve._private.utils import validate_route_prefix
from ray.serve.deployment import Deployment

from serve_ext._config.policy.keys import Schema, Section

# A model that this Ray lacks is None, and its key is then simply unknown.
_MODELS = {
    "config": schema.ServeDeploySchema,
    "application": schema.ServeApplicationSchema,
    "deployment": schema.DeploymentSchema,
    "http_options": schema.HTTPOptionsSchema,
    "grpc_options": schema.gRPCOptionsSchema,
    "logging_config": schema.LoggingConfig,
    "tracing_config": getattr(schema, "TracingConfig", None),
    "controller_options": getattr(config, "ControllerOptions", None),
    "ray_actor_options": schema.RayActorOptionsSchema,
    "autoscaling_config": config.AutoscalingConfig,
    "policy": config.AutoscalingPolicy,
    "autoscaling_policy": config.AutoscalingPolicy,
    "request_router_config": config.RequestRouterConfig,
    "backpressure_config": getattr(config, "BackpressureConfig", None),
    "gang_scheduling_config": config.GangSchedulingConfig,
    "deployment_actors": config.DeploymentActorConfig,
}
DEFAULT_POLICY = config.AutoscalingPolicy.model_fields["policy_function"].default
LISTS = {
    "applications": "application",
    "deployments": "deployment",
    "deployment_actors": "deployment_actors",
}
_PLACES = {
    "config": "at the top level",
    "application": "on the application",
    "deployment": "on the deployment",
    "policy": "under autoscaling_config.policy",
}
# Given these, Ray's models skip importing the function or class that they name.
_ALREADY_LOADED = {
    config.AutoscalingPolicy: {"_serialized_policy_def": b"-"},
    config.RequestRouterConfig: {"_serialized_request_router_cls": b"-"},
}


@cache
def load() -> Schema:
    models = {name: model for name, model in _MODELS.items() if model}
    sections = {}
    for name, model in models.items():
        # The application's model has these two only in order to refuse them.
        refused = frozenset(("host", "port") if name == "application" else ())
        sections[name] = Section(
            place=_PLACES.get(name, f"under {name}"),
            keys=frozenset(model.model_fields) - refused,
            refused=refused,
            children={
                key: LISTS.get(key, key)
                for key in model.model_fields
                if LISTS.get(key, key) in models
            },
            strict=model.model_config.get("extra") == "forbid",
        )
    # Ray's LLM builders pass this one to Deployment.options().
    parameters = frozenset(inspect.signature(Deployment.options).parameters)
    parameters -= {"self", "func_or_class", *(name for name in parameters if name[0] == "_")}
    children = sections["deployment"].children
    sections["llm_deployment"] = Section(
        place="under deployment_config",
        keys=parameters,
        children={key: child for key, child in children.items() if key in parameters},
        strict=True,
    )
    return Schema(ray.__version__, sections)


def scaling_defaults(auto: bool) -> dict[str, Any]:
    """What Ray puts where an `autoscaling_config` in YAML is silent: never the code's values."""
    return dict(_scaling_defaults(auto))


@cache
def _scaling_defaults(auto: bool) -> dict[str, Any]:
    defaults = config.AutoscalingConfig.default() if auto else config.AutoscalingConfig()
    return {key: getattr(defaults, key) for key in config.AutoscalingConfig.model_fields}


def rejections(name: str, values: dict[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Why Ray would refuse this section, now or at deploy: the key, if it names one, and why."""
    if name == "llm_deployment":
        name, values = "deployment", {**values, "name": "llm"}
    model: Any = _MODELS[name]
    remaining = dict(values)
    # Ray checks keys against each other only once each is valid, so retry without the bad ones.
    while errors := list(_errors(model, **remaining, **_ALREADY_LOADED.get(model, {}))):
        keyed = {key: why for key, why in errors[::-1] if key in remaining}
        yield from keyed.items() or errors[:1]
        if not keyed or any(_is_needed(model, key) for key in keyed):
            return
        remaining = {key: value for key, value in remaining.items() if key not in keyed}
    if name == "deployment":
        yield from _rejections_at_deploy(remaining)
    elif name == "autoscaling_config" and remaining.get("target_ongoing_requests", 0) is None:
        # Older models allow it, and the controller then fails to compare it with the limit.
        yield "target_ongoing_requests", "it must be a number, not null"


def _is_needed(model: Any, key: str | None) -> bool:
    """Whether leaving the key out would only bring an error that is not the user's."""
    return key in ("min_replicas", "max_replicas") or bool(model.model_fields[key].is_required())


def _rejections_at_deploy(values: dict[str, Any]) -> Iterator[tuple[str | None, str]]:
    # Not through DeploymentConfig, which takes 25 ms to pickle its default router.
    for _, why in _errors(json.dumps, values.get("user_config")):
        yield "user_config", why
    for key in ("placement_group_strategy", "max_replicas_per_node"):
        if key in values:
            # The bundles that a strategy needs may be set in the code.
            bundles = [{"CPU": 1}] if key == "placement_group_strategy" else None
            given = {key: values[key], "placement_group_bundles": bundles}
            for _, why in _errors(ReplicaConfig, "", b"", None, None, {}, **given):
                yield key, why


def _errors(make: Any, /, *args: Any, **values: Any) -> Iterator[tuple[str | None, str]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            make(*args, **values)
    except pydantic.ValidationError as error:
        for each in error.errors():
            key = str(each["loc"][0]) if each["loc"] else None
            why = each["msg"].removeprefix("Value error, ")
            yield key, f"{key} is required" if each["type"] == "missing" else why
    except Exception as error:
        yield None, str(error)


def route_rejections(prefix: str) -> list[str]:
    return [why for _, why in _errors(validate_route_prefix, prefix)]
