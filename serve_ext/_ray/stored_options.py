"""Our options, where Serve keeps them: under a deployment's `request_router_kwargs`.

Ray replaces a `request_router_config` whole. So those set in code are also kept among the marks.
"""

import copy
import inspect
from typing import Any

from serve_ext import _log, _options
from serve_ext._options import KEY, DeadlineOptions, Options, OptionsError
from serve_ext._ray import marker


def raw(config: Any) -> Any:
    latest = config.request_router_config.request_router_kwargs.get(KEY)
    return _options.merged(_from_code(config), latest)


def _from_code(config: Any) -> dict[str, Any] | None:
    return marker.read_note(config, "options") or None


def _keep(config: Any) -> None:
    sections = {name: dict(values) for name, values in (raw(config) or {}).items() if values}
    marker.write_note(config, sections, "options")


def stored_on(deployment: Any, sections: dict[str, dict[str, Any]]) -> Any:
    """A copy of the deployment with these options merged into the ones it has."""
    earlier = raw(deployment._deployment_config) or {}
    if not (merged := _options.merged(earlier, sections)):
        return deployment
    _options.refuse(each for each in _options.problems_of_a_part(earlier) if len(each.keys) < 2)
    _options.refuse(_options.problems_of_a_part(merged))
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
        _options.parse(raw(deployment._deployment_config))
        _check_router_class(deployment)
        _keep(deployment._deployment_config)


def _check_router_class(deployment: Any) -> None:
    router_config = deployment._deployment_config.request_router_config
    if not router_config.is_default_request_router():
        require_open_signature(deployment.name, router_config.get_request_router_class())


def require_open_signature(name: str, router_class: Any) -> None:
    try:
        inspect.signature(router_class.initialize_state).bind_partial(None, **{KEY: None})
    except TypeError:
        raise OptionsError(
            f"{name}: {router_class.__name__}.initialize_state does not accept the {KEY!r} key, "
            "so a proxy without serve_ext would fail on it. Add **kwargs to that method."
        ) from None


class LastGood:
    """Options at run time, where what cannot be used is logged once and the rest applies."""

    def __init__(self, fallback: DeadlineOptions | None = None) -> None:
        self._fallback = fallback
        self.value: Options = _options.parse(None, fallback)
        self._is_first = True

    def update(self, name: str, config: Any) -> Options:
        if self._is_first:
            self.value = _options.salvage(_from_code(config), self.value, self._fallback)[0]
            self._is_first = False
        self.value, problems = _options.salvage(raw(config), self.value, self._fallback)
        if problems:
            messages = " ".join(problem.message for problem in problems)
            _log.warn_once(f"{name}: {messages} That is ignored, and the other options apply.")
        return self.value
