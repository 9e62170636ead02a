"""Checks one Serve config."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from serve_ext._check.locate import Config
from serve_ext._check.tree import Node
from serve_ext._policy import options, scaling
from serve_ext._policy.config_keys import explain
from serve_ext._ray import schema as ray_schema

_LLM_BUILDERS = ("ray.serve.llm:", "ray.serve.llm.", "ray.llm.")
_LLM_ARGUMENTS = ("llm_configs", "llm_config", "prefill_config", "decode_config")
# Sections to which Anyscale adds keys.
_EXTENDED_BY_ANYSCALE = {"config", "grpc_options", "tracing_config"}


class Fault(NamedTuple):
    node: Node
    code: str
    message: str


def applications(config: Config) -> list[Node]:
    root = config.root
    if root.get("import_path") and not root.get("applications"):
        return [root]
    return (root.get("applications") or root).items or []


class Checker:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._schema = ray_schema.load()
        self._ray = f"Ray {self._schema.ray_version}"

    def faults(self) -> Iterator[Fault]:
        root = self._config.root
        yield from self._duplicates(root)
        apps = applications(self._config)
        if apps == [root] and not self._config.on_anyscale:
            message = (
                f"A config for a single application was removed. {self._ray} rejects it. "
                "Put the application in a list under applications."
            )
            yield Fault(_key(root, "import_path"), "removed-key", message)
        if apps == [root] or root.items is not None:
            for app in apps:
                yield from self._section("application", app)
        else:
            yield from self._section("config", root)
        yield from self._clashes(apps)

    def _rejected(self, node: Node, why: str, subject: str = "this") -> Fault:
        message = f"{self._ray} rejects {subject}: {why.rstrip('.!')}. Correct the value."
        return Fault(node, "invalid-value", message)

    def _duplicates(self, root: Node) -> Iterator[Fault]:
        pending = [root]
        while pending:
            node = pending.pop()
            pending += node.children()
            for key, lost in node.duplicates or ():
                earlier = "the earlier one" if lost.text is None else f"the earlier {lost.text:.40}"
                message = (
                    f"{key.text:.80} is a duplicate key. {self._ray} takes the last value, "
                    f"so {earlier} is not in force. Keep one of them."
                )
                yield Fault(key, "duplicate-key", message)

    def _section(self, name: str, node: Node, parent: Node | None = None) -> Iterator[Fault]:
        if node.entries is None:
            if not (node.text and node.has_placeholder()):
                yield self._rejected(node, "a mapping of keys to values is needed here")
            return
        section = self._schema.sections[name]
        values: dict[str, Any] = {}
        # Keys whose real value Ray will see but we cannot.
        unseen: set[str] = set()
        for key, (key_node, value) in node.entries.items():
            child = section.children.get(key)
            if key not in section.keys:
                if fault := self._stray(name, key, key_node, value):
                    yield fault
                    unseen.add(options.nearest(key, section.keys) or key)
            elif key in ray_schema.LISTS and value.items is not None:
                values[key] = []
                for item in value.items:
                    yield from self._section(ray_schema.LISTS[key], item, node)
            elif child and key not in ray_schema.LISTS and value.entries is not None:
                yield from self._section(child, value, node)
                if key == "autoscaling_config":
                    values[key] = {}  # Ray checks its presence against num_replicas.
            elif value.has_placeholder() or (key == "runtime_env" and self._config.on_anyscale):
                unseen.add(key)
            else:
                values[key] = value.value()

        if name == "autoscaling_config" and parent:
            yield from self._autoscaling(node, parent, values, unseen)
        else:
            yield from self._values(name, node, values, unseen)
        if name == "request_router_config":
            yield from self._our_options(node)
        elif name == "application":
            yield from self._application(node)

    def _stray(self, name: str, key: str, key_node: Node, value: Node) -> Fault | None:
        # People park YAML anchors under a made-up key, knowing that Ray ignores it.
        holds_anchors = value.anchored or any(each.anchored for each in value.children())
        code, message = explain(self._schema, name, key, value.text and value.value())
        if "$(" in key or (code == "unknown-key" and holds_anchors and "Did you" not in message):
            return None
        if name == "config" and key.startswith("x-"):
            return None
        if self._config.on_anyscale and name in _EXTENDED_BY_ANYSCALE:
            section = self._schema.sections[name]
            if not options.nearest(key, section.keys, cutoff=0.85):
                return None
        return Fault(key_node, code, message)

    def _values(
        self, name: str, node: Node, values: dict[str, Any], unseen: set[str]
    ) -> Iterator[Fault]:
        entries = node.entries or {}
        for key, why in ray_schema.rejections(name, values):
            words = re.findall(r"\w+", why)
            if key in unseen or (key not in entries and unseen.intersection(words)):
                continue
            blamed = next((word for word in (key, *words) if word in entries), None)
            where = entries[blamed][0] if blamed else node
            yield self._rejected(where, why, key if key and key in entries else "this")

    def _autoscaling(
        self, node: Node, deployment: Node, values: dict[str, Any], unseen: set[str]
    ) -> Iterator[Fault]:
        replicas = deployment.get("num_replicas")
        # An LLM builder, or a placeholder that may read "auto", brings a maximum of its own.
        auto = (replicas is not None and replicas.text != "null") or not deployment.get("name")
        values = {**ray_schema.scaling_defaults(auto), **values}
        yield from self._values("autoscaling_config", node, values, unseen)
        known = {key: value for key, value in values.items() if key not in unseen}
        limit = deployment.get("max_ongoing_requests")
        for key, (code, message) in scaling.doubts(known, limit and limit.value()):
            other = "metrics_interval_s" if code == "short-look-back" else key
            at = key if node.get(key) else other
            yield Fault(
                _key(node, at) if node.get(at) else _key(deployment, "max_ongoing_requests"),
                code,
                message,
            )

    def _our_options(self, router_config: Node) -> Iterator[Fault]:
        kwargs = router_config.get("request_router_kwargs")
        if not kwargs or not (ours := kwargs.get(options.KEY)):
            return
        for problem in options.problems(ours.value()):
            key_node, node = _key(kwargs, options.KEY), ours
            for key in problem.path:
                key_node, node = (node.entries or {})[key]
            if not node.has_placeholder() or "has no key" in problem.message:
                message = f"{problem.message} Until then, serve_ext ignores it."
                yield Fault(key_node, "invalid-option", message)

    def _application(self, app: Node) -> Iterator[Fault]:
        path, args = app.get("import_path"), app.get("args")
        if path and args and (path.text or "").startswith(_LLM_BUILDERS):
            for argument in filter(None, map(args.get, _LLM_ARGUMENTS)):
                for llm in argument.items or [argument]:
                    if (section := llm.get("deployment_config")) and section.entries:
                        yield from self._section("llm_deployment", section)

        route = app.get("route_prefix")
        if route and isinstance(prefix := route.value(), str) and not route.has_placeholder():
            for why in ray_schema.route_rejections(prefix):
                yield self._rejected(_key(app, "route_prefix"), why, "route_prefix")

        scaler, deployments = app.get("external_scaler_enabled"), app.get("deployments")
        if scaler and scaler.value() is True and deployments:
            for deployment in deployments.items or ():
                scaling_config, replicas = map(
                    deployment.get, ("autoscaling_config", "num_replicas")
                )
                if (scaling_config and scaling_config.entries) or (
                    replicas and replicas.text == "auto"
                ):
                    why = "a deployment cannot autoscale while external_scaler_enabled is true"
                    yield self._rejected(deployment, why)

    def _clashes(self, apps: list[Node]) -> Iterator[Fault]:
        # Not left to Ray's model, whose check is quadratic and names no line.
        for key, default in (("name", "default"), ("route_prefix", "/")):
            taken = set()
            for app in apps:
                node = app.get(key)
                value = node.value() if node else default
                if app.entries and isinstance(value, str) and "$(" not in value:
                    if value in taken:
                        why = f"two applications have the {key} {value!r:.80}"
                        yield self._rejected(_key(app, key) if node else app, why)
                    taken.add(value)


def _key(mapping: Node, key: str) -> Node:
    return (mapping.entries or {})[key][0]
