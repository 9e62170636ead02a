"""The app that a command tries, which the user gives as a name or as a Serve config."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from serve_ext._check.source import MAX_BYTES, text_of
from serve_ext._check.tree import Refusal, documents
from serve_ext._terminal import CannotRun


class Target(NamedTuple):
    """One application of a Serve config, and the route that requests go to."""

    config: dict[str, Any]
    application: dict[str, Any]
    route: str
    # The route prefixes of this application, and of all in the config. None ends with a slash.
    prefix: str
    prefixes: tuple[str, ...]

    @property
    def path(self) -> str:
        """What follows the prefix in the route."""
        return self.route[len(self.prefix) :]

    def within(self, path: str) -> str | None:
        """What follows the prefix in a recorded path. None unless that path is under the route."""
        route = self.route.partition("?")[0].rstrip("/")
        is_ours = _longest([route], path) == route and _longest(self.prefixes, path) == self.prefix
        return path[len(self.prefix) :] if is_ours else None


def _longest(prefixes: Iterable[str], path: str) -> str | None:
    matches = (each for each in prefixes if re.match(rf"{re.escape(each)}($|[/?])", path))
    return max(matches, key=len, default=None)


def read(given: str, route: str | None) -> Target:
    if route is not None and not route.startswith("/"):
        raise CannotRun(f"--route is {route!r}. Use a path that begins with a slash.")
    config: Any = {"applications": [{"import_path": given}]}
    if os.path.exists(given) or ":" not in given:
        config = _config(given)
    routed = {
        prefix.rstrip("/"): app
        for app in config["applications"]
        if isinstance(prefix := app.get("route_prefix", "/"), str)
    }
    routes = ", ".join(prefix or "/" for prefix in routed)
    if not routed:
        raise CannotRun(f"No application in {given} has a route. Give one a route_prefix.")
    if route is None and len(routed) > 1:
        raise CannotRun(f"{given} has several applications. Choose one with --route: {routes}.")
    route = route or next(iter(routed)) or "/"
    if (prefix := _longest(routed, route)) is None:
        raise CannotRun(f"No application in {given} serves {route}. Their routes are: {routes}.")
    return Target(config, routed[prefix], route, prefix, tuple(routed))


def _config(path: str) -> dict[str, Any]:
    remedy = f"`serve-ext check {path}` says more."
    try:
        # This parser refuses a text that would take too long to load.
        list(documents(text := _text(path)))
        config = yaml.safe_load(text)
    except Refusal as refusal:
        line = text.count("\n", 0, refusal.finding.offset) + 1
        raise CannotRun(f"{path}, line {line}: {refusal.finding.message}") from None
    except (yaml.YAMLError, ValueError):
        raise CannotRun(f"{path} is not YAML that Ray can load. {remedy}") from None
    apps = config.get("applications") if isinstance(config, dict) else None
    if not (isinstance(apps, list) and apps and all(isinstance(app, dict) for app in apps)):
        raise CannotRun(f"{path} has no list of applications. Give a Serve config, or module:app.")
    return dict(config)


def _text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise CannotRun(f"{path} is over {MAX_BYTES >> 20} MiB. Give a smaller file.")
        return text_of(data)
    except OSError as error:
        raise CannotRun(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = text_of(error.object[: error.start], "replace").count("\n") + 1
        raise CannotRun(
            f"{path}, line {line}: this is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None
