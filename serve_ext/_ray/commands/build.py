"""Builds one app without a cluster, and judges its settings as merged with its YAML.

Run as a program by `serve-ext check`: the application's config comes on standard input.
"""

import ast
import inspect
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app
from ray.serve.config import AutoscalingConfig, RequestRouterConfig

from serve_ext import _activation
from serve_ext._core.finding import Finding
from serve_ext._core.settings import KEY, OptionsError
from serve_ext._deploy import keys, limits, scaling
from serve_ext._hooks import wrap
from serve_ext._ray import app_limits, features, ignored_keys, profile, schema
from serve_ext._ray.controller import conflict
from serve_ext._ray.deploy import deployments_of

_CODES = {
    "conflict": "batch-above-limit",
    "capped": "batch-above-limit",
    "kept": "limit-kept",
    "autoscaling": "default-target",
}
_MERGED = (
    "max_ongoing_requests",
    "max_queued_requests",
    "num_replicas",
    "user_config",
    "autoscaling_config",
    "request_router_config",
)


def main(app_dir: str, result_path: str) -> None:
    application = json.load(sys.stdin)
    sys.path.insert(0, app_dir)
    variables = (application.get("runtime_env") or {}).get("env_vars") or {}
    os.environ.update({name: str(value) for name, value in variables.items()})

    bound, has_plugin = _load_without_a_cluster(application)
    _activation.deactivate()

    app = build_app(bound, name="check")
    deployments = {deployment.name: deployment for deployment in deployments_of(app)}
    results = [
        {"deployment": name, "code": finding.code, "message": finding.message}
        | (
            {"file": finding.file, "line": finding.line}
            if finding.file
            else _origin(deployments.get(name))
        )
        for name, finding in _judge(app, deployments, application, has_plugin)
    ]
    Path(result_path).write_text(json.dumps(results))


def load(application: dict[str, Any]) -> tuple[Any, bool]:
    """The bound app that a config's application names, and whether it imports the plugin."""
    # Our hooks stay, to see what Ray drops. The entry comes back only if the app imports us.
    package = sys.modules.pop("serve_ext")
    try:
        builder = import_attr(application["import_path"])
        bound = call_user_app_builder_with_args_if_necessary(builder, application.get("args") or {})
        return bound, "serve_ext" in sys.modules and _activation.is_on(features.WINDOW)
    finally:
        sys.modules["serve_ext"] = package


def _load_without_a_cluster(application: dict[str, Any]) -> tuple[Any, bool]:
    """A module that calls `serve.run` as it is imported would deploy to any cluster in reach."""
    attempts: list[object] = []
    for module in "ray", "ray._private.worker":
        wrap(module, "init", lambda *call: attempts.append(call))
    try:
        return load(application)
    except Exception:
        if not attempts:
            raise
        traceback.print_exc()
        sys.exit(
            "it failed after asking for a Ray cluster, and a check uses none. Put calls such as "
            'serve.run under `if __name__ == "__main__":`'
        )


def _judge(
    app: Any, deployments: dict[str, Any], application: dict[str, Any], has_plugin: bool
) -> Iterator[tuple[str, Finding]]:
    notes = {name: app_limits.survey(app, deployment) for name, deployment in deployments.items()}
    for name, deployment in deployments.items():
        for finding in ignored_keys.dropped(deployment._deployment_config):
            yield name, finding
    for overrides in application.get("deployments") or ():
        if (name := overrides.get("name")) in deployments:
            yield from _merge(name, deployments[name]._deployment_config, overrides)
        else:
            names = ", ".join(deployments)
            message = f"the app has no such deployment, so the deploy fails. Use one of: {names}."
            yield str(name), Finding("invalid-value", message)

    configs = {name: deployment._deployment_config for name, deployment in deployments.items()}
    nodes = [app_limits.node(name, config, notes[name]) for name, config in configs.items()]
    by_name = {node.name: node for node in nodes}
    for name, verdict in limits.plan(nodes, may_resize=has_plugin).items():
        for remark in verdict.remarks:
            where = remark.obstacle
            found = Finding(_CODES.get(remark.kind, ""), remark.message)
            if where and where.line:
                found = found._replace(file=os.path.relpath(where.file), line=where.line)
            if remark.is_a_conflict and has_plugin and by_name[name].options.on_conflict == "error":
                message = f"{remark.message} Until then the deploy fails."
                yield name, found._replace(code="invalid-value", message=message)
            elif found.code:
                yield name, found
        if configs[name].user_config is not None and _lacks_reconfigure(deployments[name]):
            yield name, keys.no_reconfigure(name)
        for message in app_limits.misnamed(by_name[name]):
            yield name, Finding("invalid-option", message)
        if autoscaling := configs[name].autoscaling_config:
            for finding in scaling.doubts(dict(autoscaling), verdict.limit):
                yield name, finding
        if why := conflict(name, configs[name], bool(application.get("autoscaling_policy"))):
            yield name, Finding("invalid-option", why)
        router_config = configs[name].request_router_config
        if KEY in router_config.request_router_kwargs:
            try:
                profile.require_open_signature(name, router_config.get_request_router_class())
            except OptionsError as error:
                yield name, Finding("invalid-option", str(error))


def _lacks_reconfigure(deployment: Any) -> bool:
    """An instance may also get that method from its constructor, or from `__getattr__`."""
    definition = deployment.func_or_class
    if not inspect.isclass(definition):
        return True
    functions = [f for _, f in inspect.getmembers(definition, inspect.isfunction)]
    names = {*dir(definition), *(n for f in functions for n in f.__code__.co_names)}
    return not names & {"reconfigure", "__getattr__", "setattr"}


def _merge(name: str, config: Any, overrides: dict[str, Any]) -> Iterator[tuple[str, Finding]]:
    """Each setting in YAML replaces the code's whole."""
    values = {key: overrides[key] for key in _MERGED if key in overrides}
    count = values.get("num_replicas")
    if type(count) is int and config.autoscaling_config and "autoscaling_config" not in values:
        yield name, scaling.ignored_replicas(count)
    # Values that Ray refuses have been reported from the text, and leave the code's in place.
    with suppress(ValueError, TypeError):
        if values.get("num_replicas") == "auto":
            given = values.get("autoscaling_config") or config.autoscaling_config or {}
            merged = {**schema.scaling_defaults(auto=True), **dict(given)}
            values.update(num_replicas=1, autoscaling_config=merged)
    models = {"autoscaling_config": AutoscalingConfig, "request_router_config": RequestRouterConfig}
    for key, value in values.items():
        try:
            setattr(config, key, models[key](**value) if key in models and value else value)
        except (ImportError, AttributeError) as error:
            yield (
                name,
                Finding(
                    "invalid-value", f"{key} names something that cannot be imported: {error}."
                ),
            )
        except (ValueError, TypeError):
            continue
        config.user_configured_option_names.add(key)


def _origin(deployment: Any) -> dict[str, Any]:
    """The file and line of a deployment's definition."""
    with suppress(TypeError, OSError, SyntaxError, StopIteration, AttributeError):
        definition = inspect.unwrap(deployment.func_or_class)
        path = Path(inspect.getfile(definition))
        nodes = ast.walk(ast.parse(path.read_bytes()))
        found: Any = next(
            node for node in nodes if getattr(node, "name", "") == definition.__name__
        )
        return {"file": os.path.relpath(path), "line": found.lineno}
    return {}


if __name__ == "__main__":
    main(*sys.argv[1:])
