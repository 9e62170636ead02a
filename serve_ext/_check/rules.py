"""Checks one Serve config."""

import re
from collections.abc import Iterator
from typing import Any

from serve_ext import _options
from serve_ext._check.locate import Config
from serve_ext._check.tree import Node
from serve_ext._config.adapter import schema as ray_schema
from serve_ext._config.policy import scaling
from serve_ext._config.policy.keys import explain
from serve_ext._finding import Finding

_LLM_BUILDERS = ("ray.serve.llm:", "ray.serve.llm.", "ray.llm.")
_LLM_ARGUMENTS = ("llm_configs", "llm_config", "prefill_config", "decode_config")
# Sections to which Anyscale adds keys.
_EXTENDED_BY_ANYSCALE = {"config", "grpc_options", "tracing_config"}


def applications(config: Config) -> list[Node]:
    root = config.root
    if root.get("import_path") and not root.get("applications"):
        return [root]
    return (root.get("applications") or root).items or []


class Checker:
    """Finds what Ray would ignore or reject in one Serve config."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._schema = ray_schema.load()
        self._ray = f"Ray {self._schema.ray_version}"

    def findings(self) -> Iterator[Finding]:
        root = self._config.root
        yield from self._duplicates(root)
        apps = applications(self._config)
        if apps == [root] and not self._config.on_anyscale:
            message = (
                f"A config for a single application was removed. {self._ray} rejects it. "
                "Put the application in a list under applications."
            )
            yield _at(_key(root, "import_path"), Finding("removed-key", message))
        if apps == [root] or root.items is not None:
            for app in apps:
                yield from self._section("application", app)
        else:
            yield from self._section("config", root)
        yield from self._clashes(apps)

    def _rejected(self, node: Node, why: str, subject: str = "this") -> Finding:
        message = f"{self._ray} rejects {subject}: {why.rstrip('.!')}. Correct the value."
        return _at(node, Finding("invalid-value", message))

    def _duplicates(self, root: Node) -> Iterator[Finding]:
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
                yield _at(key, Finding("duplicate-key", message))

    def _section(self, name: str, node: Node, parent: Node | None = None) -> Iterator[Finding]:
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
                if finding := self._stray(name, key, key_node, value):
                    yield finding
                    unseen.add(_options.nearest(key, section.keys) or key)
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

    def _stray(self, name: str, key: str, key_node: Node, value: Node) -> Finding | None:
        # People park YAML anchors under a made-up key, knowing that Ray ignores it.
        holds_anchors = value.anchored or any(each.anchored for each in value.children())
        finding = explain(self._schema, name, key, value.text and value.value())
        is_made_up = finding.code == "unknown-key" and not finding.suggestion
        if "$(" in key or (is_made_up and holds_anchors):
            return None
        if name == "config" and key.startswith("x-"):
            return None
        if self._config.on_anyscale and name in _EXTENDED_BY_ANYSCALE:
            section = self._schema.sections[name]
            if not _options.nearest(key, section.keys, cutoff=0.85):
                return None
        return _at(key_node, finding)

    def _values(
        self, name: str, node: Node, values: dict[str, Any], unseen: set[str]
    ) -> Iterator[Finding]:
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
    ) -> Iterator[Finding]:
        replicas = deployment.get("num_replicas")
        # An LLM builder, or a placeholder that may read "auto", brings a maximum of its own.
        auto = (replicas is not None and replicas.text != "null") or not deployment.get("name")
        values = {**ray_schema.scaling_defaults(auto), **values}
        yield from self._values("autoscaling_config", node, values, unseen)
        known = {key: value for key, value in values.items() if key not in unseen}
        limit = deployment.get("max_ongoing_requests")
        for doubt in scaling.doubts(known, limit and limit.value()):
            # The key at fault may have its default, and then the other one is shown.
            other = ("metrics_interval_s",) if doubt.code == "short-look-back" else ()
            written = [_key(node, key) for key in (*doubt.keys, *other) if node.get(key)]
            yield _at(written[0] if written else _key(deployment, "max_ongoing_requests"), doubt)

    def _our_options(self, router_config: Node) -> Iterator[Finding]:
        kwargs = router_config.get("request_router_kwargs")
        if not kwargs or not (ours := kwargs.get(_options.KEY)):
            return
        for problem in _options.problems(ours.value()):
            key_node, node = _key(kwargs, _options.KEY), ours
            for key in problem.keys:
                key_node, node = (node.entries or {})[key]
            if not node.has_placeholder() or problem.is_stray_key:
                message = f"{problem.message} Until then, serve_ext ignores it."
                yield _at(key_node, problem._replace(message=message))

    def _application(self, app: Node) -> Iterator[Finding]:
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
        for deployment in (deployments and deployments.items) or ():
            yield from self._target_utilization(deployment, app)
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

    def _target_utilization(self, deployment: Node, app: Node) -> Iterator[Finding]:
        """Only what the text settles. Where it is silent, the code may autoscale."""
        ours = deployment.get("request_router_config", "request_router_kwargs", _options.KEY)
        section = ours and ours.get("autoscaling")
        if not (section and (target := section.get("target_utilization")) and target.value()):
            return
        scaling = deployment.get("autoscaling_config")
        replicas = deployment.get("num_replicas")
        is_auto = replicas is not None and (replicas.text == "auto" or replicas.has_placeholder())
        is_off = scaling is not None and scaling.value() is None and not is_auto
        policies = deployment.get("autoscaling_config", "policy"), app.get("autoscaling_policy")
        functions = (each and each.get("policy_function") for each in policies)
        has_policy = any(each and each.text != ray_schema.DEFAULT_POLICY for each in functions)
        if why := _options.scaling_conflict(not is_off, has_policy):
            yield _at(_key(section, "target_utilization"), Finding("invalid-option", why))

    def _clashes(self, apps: list[Node]) -> Iterator[Finding]:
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


def _at(node: Node, finding: Finding) -> Finding:
    return finding._replace(offset=node.offset)


def _key(mapping: Node, key: str) -> Node:
    return (mapping.entries or {})[key][0]
