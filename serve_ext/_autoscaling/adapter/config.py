"""The option on a deployment's config, and what it cannot be combined with.

FROZEN: the controller may run another release than the replicas that send it these metrics.
"""

from collections.abc import Iterator
from typing import Any

from ray.serve.exceptions import RayServeException

from serve_ext._options import OptionsError, scaling_conflict
from serve_ext._ray.built_app import deployments_of
from serve_ext._ray.stored_options import LastGood
from serve_ext.extension import contained, is_marked

METRIC = "serve_ext:1:"
SPAN = METRIC + "seconds"


def target_of(name: str, config: Any) -> float | None:
    """The target utilization, if our policy decides for this deployment."""
    if not is_marked(config, "autoscaling") or conflict(name, config):
        return None
    return LastGood().update(name, config).autoscaling.target_utilization


def conflict(name: str, config: Any, app_has_policy: bool = False) -> str | None:
    if LastGood().update(name, config).autoscaling.target_utilization is None:
        return None
    scaling = config.autoscaling_config
    has_policy = app_has_policy or (scaling and not scaling.policy.is_default_policy_function())
    return scaling_conflict(scaling is not None, bool(has_policy))


def _conflicts(configs: dict[str, Any], app_has_policy: bool = False) -> Iterator[str]:
    for name, config in configs.items():
        if is_marked(config, "autoscaling") and (why := conflict(name, config, app_has_policy)):
            yield f"{name}: {why}"


def check_run(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Not when the app is built, as YAML may yet give it an `autoscaling_config`."""
    found: list[str] = []
    with contained("checking autoscaling options"):
        for app in args[0] if args else kwargs["built_apps"]:
            found += _conflicts(
                {each.name: each._deployment_config for each in deployments_of(app)}
            )
    if found:
        raise OptionsError(" ".join(found))
    return wrapped(*args, **kwargs)


def check_yaml(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    infos, found = wrapped(*args, **kwargs), []
    with contained("checking autoscaling options under a YAML config"):
        configs = {name: info.deployment_config for name, info in infos.items()}
        found = list(_conflicts(configs, bool(getattr(args[1], "autoscaling_policy", None))))
    if found:
        # Ray catches this around the call, and fails this one app.
        raise RayServeException("serve_ext: " + " ".join(found))
    return infos
