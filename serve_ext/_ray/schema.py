"""Valid keys and values, taken from the installed Ray's own models. Imports nothing they name."""

import inspect
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import pydantic
import ray
from ray import serve
from ray.runtime_env import RuntimeEnv
from ray.serve import config, schema
from ray.serve.deployment import Deployment

from serve_ext._deploy.keys import Schema, Section
from serve_ext._ray.names import DeploymentConfig, ReplicaConfig, validate_route_prefix

# A model that this Ray lacks is None, and its key is then simply unknown.
MODELS: dict[str, Any] = {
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
    models = {name: model for name, model in MODELS.items() if model}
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
                if LISTS.get(key, key) in (*models, "runtime_env")
            },
            strict=model.model_config.get("extra") == "forbid",
            defaults=_defaults(DeploymentConfig if name == "deployment" else model),
        )
    public = frozenset(key for key in RuntimeEnv.known_fields if key[0] != "_")
    sections["runtime_env"] = Section("under runtime_env", public, is_open=True)
    # Ray's LLM builders pass this one to Deployment.options().
    parameters = _parameters(Deployment.options) - {"func_or_class"}
    children = sections["deployment"].children
    sections["llm_deployment"] = Section(
        place="under deployment_config",
        keys=parameters,
        children={key: child for key, child in children.items() if key in parameters},
        strict=True,
    )
    return Schema(ray.__version__, sections)


@cache
def load_for_python(our_batch: Any = None) -> Schema:
    """With the parameters of Ray's functions, and those of one batch decorator, as sections."""
    sections = dict(load().sections)
    keys = (_parameters(serve.deployment) | _parameters(Deployment.options)) - {"version"}
    children = {key: child for key, child in sections["deployment"].children.items() if key in keys}
    sections["deployment"] = Section("on the deployment", keys, {**children, "": "batch"}, True)
    sections["ray_actor_options"] = replace(sections["ray_actor_options"], strict=True)
    decorator, function = (
        ("serve_ext.batch", our_batch) if our_batch else ("serve.batch", serve.batch)
    )
    defaults = {key: each.default for key, each in inspect.signature(function).parameters.items()}
    sections["batch"] = Section(
        f"on @{decorator}", _parameters(function), strict=True, defaults=defaults
    )
    return Schema(ray.__version__, sections)


def _parameters(function: Any) -> frozenset[str]:
    names = inspect.signature(function).parameters
    return frozenset(name for name in names if name != "self" and name[0] != "_")


def _defaults(model: Any) -> dict[str, Any]:
    defaults = {key: each.default for key, each in model.model_fields.items()}
    plain = (int, float, str)
    return {
        key: getattr(value, "value", value)
        for key, value in defaults.items()
        if isinstance(value, plain)
    }


def scaling_defaults(auto: bool) -> dict[str, Any]:
    """What Ray puts where an `autoscaling_config` in YAML is silent: never the code's values."""
    return dict(_scaling_defaults(auto))


@cache
def _scaling_defaults(auto: bool) -> dict[str, Any]:
    defaults = config.AutoscalingConfig.default() if auto else config.AutoscalingConfig()
    return {key: getattr(defaults, key) for key in config.AutoscalingConfig.model_fields}


def rejections(name: str, values: dict[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Why Ray would refuse this section, now or at deploy: the key, if it names one, and why."""
    if name == "runtime_env":
        yield from _runtime_env_rejections(values)
        return
    if name == "llm_deployment":
        name, values = "deployment", {**values, "name": "llm"}
    model = MODELS[name]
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


def _runtime_env_rejections(values: dict[str, Any]) -> Iterator[tuple[str | None, str]]:
    """What names a file is left out, as Ray would look for it on this machine."""
    known = {
        key: value
        for key, value in values.items()
        if key in RuntimeEnv.known_fields
        and key not in ("working_dir", "py_modules")
        and not (key in ("pip", "uv", "conda") and isinstance(value, str))
    }
    alone = [(key, why) for key in known for _, why in _errors(RuntimeEnv, **{key: known[key]})]
    yield from alone or _errors(RuntimeEnv, **known)


def placement_rejections(
    actor_options: dict[str, Any] | None, bundles: Any
) -> Iterator[tuple[str, str]]:
    """Without `actor_options`, those of the code are in force, and may ask for nothing."""
    try:
        model = schema.RayActorOptionsSchema(**(actor_options or {}))
        given = schema.DeploymentSchema(name="any", placement_group_bundles=bundles or [])
    except Exception:
        return  # Ray's models have had their say.
    options = {"num_cpus": 0} if actor_options is None else model.model_dump(exclude_unset=True)
    for key, each in (
        ("ray_actor_options", None),
        ("placement_group_bundles", given.placement_group_bundles),
    ):
        for _, why in _errors(
            ReplicaConfig, "", b"", None, None, {**options}, placement_group_bundles=each or None
        ):
            yield key, why
            return


def decorator_rejections(
    section: str, numbers: dict[str, float], autoscales: bool
) -> Iterator[tuple[str, str]]:
    """Why `serve.batch` or `serve.deployment` would refuse these keywords, each taken alone."""
    decorator = serve.batch if section == "batch" else serve.deployment
    for key in sorted(numbers.keys() & _parameters(decorator) - {"user_config"}):
        beside: Any = {"autoscaling_config": {}} if autoscales and key == "num_replicas" else {}
        for _, why in _errors(decorator, **{key: numbers[key]}, **beside):
            yield key, why
            break


def route_rejections(prefix: str) -> list[str]:
    return [why for _, why in _errors(validate_route_prefix, prefix)]
