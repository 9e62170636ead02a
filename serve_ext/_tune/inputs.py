"""What the user gives: the app, as a name or a Serve config, and the sample of requests."""

import json
import os
import re
from typing import Any, NamedTuple

import yaml

from serve_ext._check.source import MAX_BYTES, text_of
from serve_ext._check.tree import Refusal, documents
from serve_ext._terminal import CannotRun

_MOST_SAMPLE_BYTES = 256 * 2**20


class Body(NamedTuple):
    """One request of the sample."""

    line: int
    data: bytes


class Target(NamedTuple):
    """One application of a Serve config, and the path within it that requests go to."""

    config: dict[str, Any]
    application: dict[str, Any]
    path: str


def bodies(path: str) -> list[Body]:
    found = []
    for number, line in enumerate(re.split("\r\n|\r|\n", _text(path, _MOST_SAMPLE_BYTES)), 1):
        # Files that were joined may have a byte order mark inside.
        if line := line.lstrip("\ufeff").strip():
            try:
                json.loads(line)
                found.append(Body(number, line.encode()))
            except (ValueError, RecursionError) as error:
                column = (
                    f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                )
                raise CannotRun(
                    f"{path}, line {number}{column}: this is not JSON "
                    f"({getattr(error, 'msg', error)}). Write one whole body on each line."
                ) from None
    if not found:
        raise CannotRun(f"{path} has no requests. Write one JSON body on each line.")
    return found


def target(given: str, route: str | None) -> Target:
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
    matches = [each for each in routed if re.match(rf"{re.escape(each)}($|[/?])", route)]
    if not matches:
        raise CannotRun(f"No application in {given} serves {route}. Their routes are: {routes}.")
    prefix = max(matches, key=len)
    return Target(config, routed[prefix], route[len(prefix) :])


def _config(path: str) -> dict[str, Any]:
    remedy = f"`serve-ext check {path}` says more."
    try:
        # This parser refuses a text that would take too long to load.
        list(documents(text := _text(path, MAX_BYTES)))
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


def _text(path: str, most_bytes: int) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise CannotRun(f"{path} is over {most_bytes >> 20} MiB. Give a smaller file.")
        return text_of(data)
    except OSError as error:
        raise CannotRun(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = text_of(error.object[: error.start], "replace").count("\n") + 1
        raise CannotRun(
            f"{path}, line {line}: this is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None
