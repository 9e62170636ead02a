"""What a deployment asks of the plugin, as Serve keeps it: marks, options and the build's note.

The options are under `request_router_kwargs`. YAML replaces a `request_router_config` whole, so
those that were set in code are also kept among the marks.
"""

import copy
import inspect
from typing import Any

from serve_ext import _activation, _log
from serve_ext._core import settings
from serve_ext._core.settings import DEFAULTS, KEY, OptionsError, Settings
from serve_ext._ray import marker


class Profile:
    """One deployment's features and options in one process. It follows the config's changes."""

    def __init__(self) -> None:
        self.config: Any = None
        # The extensions that the app was built with and that are active here, and their parts.
        self.features: frozenset[str] = frozenset()
        self.settings = DEFAULTS
        self.note: dict[str, Any] = {}
        self.has_users_limit = False
        self._active: frozenset[str] | None = None

    def is_current(self, config: Any) -> bool:
        return config is self.config and self._active is _activation.active

    def follow(self, name: str, config: Any) -> "Profile":
        if not self.is_current(config):
            last_good = self.settings if self.features else None
            # First, so that a fault is not met again for each request.
            self.config, self._active, self.features = config, _activation.active, frozenset()
            if marker.is_marked(config):
                self.settings = settings_of(name, config, last_good)
                self.note, self.has_users_limit = (
                    marker.read_note(config),
                    marker.has_users_limit(config),
                )
                marked = [name for name in self._active if marker.is_marked(config, name)]
                self.features = frozenset(marked).union(
                    *(_activation.parts.get(n, ()) for n in marked)
                )
        return self


def settings_of(name: str, config: Any, last_good: Settings | None = None) -> Settings:
    """What cannot be used is logged once, and the rest applies."""
    last_good = last_good or settings.salvage(_from_code(config))[0]
    found, problems = settings.salvage(raw(config), last_good)
    if problems:
        messages = " ".join(problem.message for problem in problems)
        _log.warn_once(f"{name}: {messages} That is ignored, and the other options apply.")
    return found


def raw(config: Any) -> Any:
    latest = config.request_router_config.request_router_kwargs.get(KEY)
    return settings.merged(_from_code(config), latest)


def stored_on(deployment: Any, sections: dict[str, dict[str, Any]]) -> Any:
    """A copy of the deployment with these options merged into the ones it has."""
    earlier = raw(deployment._deployment_config) or {}
    if not (merged := settings.merged(earlier, sections)):
        return deployment
    settings.refuse(each for each in settings.problems_of_a_part(earlier) if len(each.keys) < 2)
    settings.refuse(settings.problems_of_a_part(merged))
    router_config = copy.deepcopy(deployment._deployment_config.request_router_config)
    router_config.request_router_kwargs = {**router_config.request_router_kwargs, KEY: merged}
    result = deployment.options(request_router_config=router_config)
    # The values are judged together when the app is built, as more may be stacked on top.
    _check_router_class(result)
    _keep(result._deployment_config)
    return result


def validate(deployment: Any) -> None:
    """Fail now on what a proxy could only log, or would choke on."""
    if KEY in deployment._deployment_config.request_router_config.request_router_kwargs:
        settings.refuse(settings.problems(raw(deployment._deployment_config)))
        _check_router_class(deployment)
        _keep(deployment._deployment_config)


def require_open_signature(name: str, router_class: Any) -> None:
    try:
        inspect.signature(router_class.initialize_state).bind_partial(None, **{KEY: None})
    except TypeError:
        raise OptionsError(
            f"{name}: {router_class.__name__}.initialize_state does not accept the {KEY!r} key, "
            "so a proxy without serve_ext would fail on it. Add **kwargs to that method."
        ) from None


def _check_router_class(deployment: Any) -> None:
    router_config = deployment._deployment_config.request_router_config
    if not router_config.is_default_request_router():
        require_open_signature(deployment.name, router_config.get_request_router_class())


def _from_code(config: Any) -> dict[str, Any] | None:
    return marker.read_note(config, "options") or None


def _keep(config: Any) -> None:
    sections = {name: dict(values) for name, values in (raw(config) or {}).items() if values}
    marker.write_note(config, sections, "options")
