"""Notices keys that Ray drops from a deployment's settings, and warns when it is deployed."""

from typing import Any

from serve_ext import _activation, _log
from serve_ext._core.finding import Finding
from serve_ext._deploy.keys import stray_keys
from serve_ext._log import contained
from serve_ext._ray import schema

# Among a section's private attributes, which are copied with it but never dumped. They are
# pickled with it too, so this holds plain pairs of code and message.
_DROPPED = "_serve_ext_dropped"
SECTIONS = {
    "AutoscalingConfig": "autoscaling_config",
    "RequestRouterConfig": "request_router_config",
    "GangSchedulingConfig": "gang_scheduling_config",
}


def note_section(wrapped: Any, section: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    with contained("looking for ignored keys"):
        if name := SECTIONS.get(type(section).__name__):
            _note(section, name, kwargs)


def note_assignment(wrapped: Any, config: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    name, value = args
    with contained("looking for ignored keys"):
        if name in SECTIONS.values() and isinstance(value, dict):
            _note(getattr(config, name), name, value)


def _note(section: Any, name: str, given: dict[str, Any]) -> None:
    found = [(each.code, each.message) for each in stray_keys(schema.load(), name, given)]
    if found and _activation.is_asked_for():
        private = {**(section.__pydantic_private__ or {}), _DROPPED: found}
        object.__setattr__(section, "__pydantic_private__", private)


def dropped(config: Any) -> list[Finding]:
    sections = (getattr(config, name, None) for name in SECTIONS.values())
    privates = (getattr(section, "__pydantic_private__", None) or {} for section in sections)
    return [Finding(*fields) for private in privates for fields in private.get(_DROPPED, ())]


def warn_for_code(configs: dict[str, Any]) -> None:
    for name, config in configs.items():
        for finding in dropped(config):
            _log.warn(f"{name}: {finding.message}")


def warn_for_yaml(configs: dict[str, Any], application: Any) -> None:
    """Only sections that Ray types as plain dicts still have their stray keys at this point."""
    for deployment in application.deployments if application else ():
        if deployment.name in configs:
            given = {key: getattr(deployment, key) for key in deployment.model_fields_set}
            for finding in stray_keys(schema.load(), "deployment", given):
                _log.warn(f"{deployment.name}: {finding.message}")
