"""An app's steps from where it is built to its controller, and the loaders that go with it."""

import pickle
from typing import Any

from ray.serve.exceptions import RayServeException

from serve_ext import _activation
from serve_ext._core.settings import OptionsError
from serve_ext._deploy import discovery
from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._ray import app_limits, controller, features, ignored_keys, marker, profile


def deployments_of(app: Any) -> list[Any]:
    """A built app's Python deployments, callees first. They are copies, and so ours to change."""
    ingress_router = getattr(app, "ingress_request_router_deployment", None)
    every = [*app.deployments, *([ingress_router] if ingress_router else [])]
    return [deployment for deployment in every if deployment._deployment_config.needs_pickle()]


def build(wrapped: Any, app: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    deployments, refusals = [], app_limits.Refusals([], [])
    with contained("marking an app"):
        deployments = deployments_of(app)
        for deployment in deployments if _activation.is_asked_for() else ():
            marker.mark(deployment._deployment_config, _activation.active)
            load_in_replicas(deployment)
    configs = {each.name: each._deployment_config for each in deployments}
    for deployment in deployments:
        if marker.is_marked(deployment._deployment_config):
            profile.validate(deployment)
            _require_a_loader(deployment)
    with contained("sizing an app's limits"):
        sized = _having("batching", configs)
        for deployment in (each for each in deployments if each.name in sized):
            marker.write_note(sized[deployment.name], app_limits.survey(app, deployment))
        refusals = app_limits.apply(sized, _activation.is_on(features.WINDOW))
    if refusals.bad_options:
        raise OptionsError(" ".join(refusals.bad_options))
    if refusals.conflicts:
        raise RayServeException(" ".join(refusals.conflicts))
    with contained("looking for ignored keys"):
        ignored_keys.warn_for_code(_having("config_warnings", configs))


def _require_a_loader(deployment: Any) -> None:
    wanted = set(profile.settings_of(deployment.name, deployment._deployment_config).models.preload)
    if wanted and (why := discovery.why_no_preload(deployment.func_or_class, len(wanted))):
        raise OptionsError(f"{deployment.name}: {why}")


def run(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """`serve.run`. Not judged when the app is built, as YAML may yet give it what it lacks."""
    refusals: list[str] = []
    with contained("checking autoscaling options"):
        for app in argument(args, kwargs, 0, "built_apps"):
            refusals += _conflicts(
                {each.name: each._deployment_config for each in deployments_of(app)}
            )
    if refusals:
        raise OptionsError(" ".join(refusals))
    return wrapped(*args, **kwargs)


def apply_yaml(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Size and check an app again in the controller, as YAML may change options and limits."""
    built, application, refusals = {}, None, []
    with contained("looking for ignored keys in YAML"):
        built = _configs_of(argument(args, kwargs, 0, "deployment_infos"))
        application = argument(args, kwargs, 1, "override_config")
        ignored_keys.warn_for_yaml(_having("config_warnings", built), application)
    infos = wrapped(*args, **kwargs)
    with contained("applying options under a YAML config"):
        configs, has_policy = _configs_of(infos), getattr(application, "autoscaling_policy", None)
        may_raise = _activation.is_on(features.WINDOW)
        found = app_limits.apply(
            _having("batching", configs), may_raise, _having("batching", built)
        )
        refusals = [*found.bad_options, *found.conflicts]
        refusals += [f"serve_ext: {each}" for each in _conflicts(configs, bool(has_policy))]
    if refusals:
        # Ray catches this around the call, and fails this one app.
        raise RayServeException(" ".join(refusals))
    return infos


def _configs_of(infos: dict[str, Any]) -> dict[str, Any]:
    return {name: info.deployment_config for name, info in infos.items()}


def _having(extension: str, configs: dict[str, Any]) -> dict[str, Any]:
    if extension not in _activation.active:
        return {}
    return {name: config for name, config in configs.items() if marker.is_marked(config, extension)}


def _conflicts(configs: dict[str, Any], app_has_policy: bool = False) -> list[str]:
    found = (
        (name, controller.conflict(name, config, app_has_policy))
        for name, config in _having("autoscaling", configs).items()
    )
    return [f"{name}: {why}" for name, why in found if why]


# The three loaders.


def load_in_replicas(deployment: Any) -> None:
    if marker.is_marked(deployment._deployment_config):
        config = deployment._replica_config
        config.serialized_deployment_def = marker.with_loader(config.serialized_deployment_def)


def load_in_the_controller(wrapped: Any, config: Any, args: Any, kwargs: Any) -> Any:
    proto = wrapped(*args, **kwargs)
    with contained("adding a loader to a config"):
        if marker.is_marked(config):
            section = proto.request_router_config
            pickled = section.request_router_kwargs or pickle.dumps({})
            section.request_router_kwargs = marker.with_loader(pickled)
    return proto


def load_in_routers(info: Any) -> None:
    if marker.is_marked(info.deployment_config):
        marker.arm(info.deployment_config)
