"""Puts our autoscaling policy in the place of Ray's default one, in the controller.

It is put there by a hook, and not named in the config. So Serve's checkpoint holds none of our
code, and a controller without the plugin simply runs Ray's policy.
"""

from contextvars import ContextVar
from typing import Any

from serve_ext._autoscaling.capacity import CapacityPolicy
from serve_ext._deploy import scaling
from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._ray.marker import is_marked
from serve_ext._ray.profile import settings_of

# Of the deployment that the controller is registering.
_target: ContextVar[float | None] = ContextVar("serve_ext_target_utilization", default=None)


def target_of(name: str, config: Any) -> float | None:
    """The target utilization, if our policy decides for this deployment."""
    if not is_marked(config, "autoscaling") or conflict(name, config):
        return None
    return settings_of(name, config).autoscaling.target_utilization


def conflict(name: str, config: Any, app_has_policy: bool = False) -> str | None:
    if settings_of(name, config).autoscaling.target_utilization is None:
        return None
    given = config.autoscaling_config
    has_policy = app_has_policy or (given and not given.policy.is_default_policy_function())
    return scaling.conflict(given is not None, bool(has_policy))


def register(wrapped: Any, state: Any, args: Any, kwargs: Any) -> Any:
    target = None
    with contained("reading a deployment's target utilization"):
        config = argument(args, kwargs, 0, "info").deployment_config
        target = target_of(state._deployment_id.name, config)
    token = _target.set(target)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _target.reset(token)


def choose_policy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (target := _target.get()) and args:
        args = (CapacityPolicy(target, args[0]), *args[1:])
    return wrapped(*args, **kwargs)
