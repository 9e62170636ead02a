"""Checks one Serve config."""

import re
from collections.abc import Iterator
from typing import Any

from serve_ext._check.locate import Config
from serve_ext._check.places import Place, with_its_move
from serve_ext._check.tree import Node, is_placeholder
from serve_ext._core import settings
from serve_ext._core.finding import Finding
from serve_ext._core.spelling import nearest
from serve_ext._deploy import scaling
from serve_ext._deploy.keys import explain
from serve_ext._ray import schema as ray_schema

_LLM_BUILDERS = ("ray.serve.llm:", "ray.serve.llm.", "ray.llm.")
_LLM_ARGUMENTS = ("llm_configs", "llm_config", "prefill_config", "decode_config")
# Sections to which Anyscale adds keys.
_EXTENDED_BY_ANYSCALE = {"config", "grpc_options", "tracing_config"}


class Checker:
    """Finds what Ray would ignore or reject in one Serve config."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._schema = ray_schema.load()
        self._ray = f"Ray {self._schema.ray_version}"

    def findings(self) -> Iterator[Finding]:
        root = self._config.root
        yield from self._duplicates(root)
        apps = self._config.applications()
        if apps == [root] and not self._config.on_anyscale:
            message = (
                f"A config for a single application was removed. {self._ray} rejects it. "
                "Put the application in a list under applications."
            )
            yield _at(_key(root, "import_path"), Finding("removed-key", message))
        if root.items and self._config.is_whole:
            message = (
                f"This config is a bare list, which KubeRay and {self._ray} reject. "
                "Put the list under the key applications."
            )
            yield _at(root, Finding("invalid-value", message))
        if apps == [root] or root.items is not None:
            for index, app in enumerate(apps):
                yield from self._section(Place("application", app, () if app is root else (index,)))
        else:
            yield from self._section(Place("config", root))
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

    def _section(self, place: Place) -> Iterator[Finding]:
        name, node = place.section, place.node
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
                    yield with_its_move(finding, self._schema, place, key)
                    unseen.add(finding.suggestion or nearest(key, section.keys) or key)
            elif key in ray_schema.LISTS and value.items is not None:
                values[key] = []
                for index, item in enumerate(value.items):
                    yield from self._section(place.child(ray_schema.LISTS[key], item, key, index))
            elif child == "runtime_env" and self._config.on_anyscale:
                unseen.add(key)
            elif child and key not in ray_schema.LISTS and value.entries is not None:
                yield from self._section(place.child(child, value, key))
                if key == "autoscaling_config":
                    values[key] = {}  # Ray checks its presence against num_replicas.
                elif key == "runtime_env":
                    # Its URIs are judged by the section that it stands in.
                    known = (
                        each for each in value.entries.items() if not each[1][1].has_placeholder()
                    )
                    values[key] = {name: entry[1].value() for name, entry in known}
            # A variable's value is text, whatever is filled in.
            elif value.has_placeholder() and not (key == "env_vars" and value.entries):
                unseen.add(key)
            else:
                values[key] = value.value()

        if name == "autoscaling_config" and place.parent:
            yield from self._autoscaling(node, place.parent.node, values, unseen)
        else:
            yield from self._values(name, node, values, unseen)
        if name == "request_router_config":
            yield from self._our_options(place)
        elif name == "application":
            yield from self._application(place)
        elif name in ("deployment", "llm_deployment"):
            yield from self._placement(node)

    def _stray(self, name: str, key: str, key_node: Node, value: Node) -> Finding | None:
        finding = explain(self._schema, name, key, value.value())
        if not finding or is_placeholder(key):
            return None
        is_near = bool(finding.reading or nearest(key, self._schema.sections[name].keys, 0.85))
        is_serves = is_near or finding.code != "unknown-key"
        # People park YAML anchors under a made-up key, knowing that Ray ignores it.
        anchors = [] if finding.is_refused else list(_anchors_after(key_node.offset, value))
        if anchors and not is_serves:
            return None
        if name == "config":
            is_holder = any(each.is_shared for each in anchors)
            if is_holder or self._config.is_anyscales(key) or key.startswith("x-"):
                return None
            # Helm values have their own runtime_env, resources, port and the like.
            if self._config.is_guest and not (finding.code == "unknown-key" and is_near):
                return None
        if self._config.on_anyscale and name in _EXTENDED_BY_ANYSCALE and not is_serves:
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

    def _our_options(self, router_config: Place) -> Iterator[Finding]:
        kwargs = router_config.node.get("request_router_kwargs")
        if not kwargs or not (ours := kwargs.get(settings.KEY)):
            return
        for problem in settings.problems(ours.value()):
            key_node, node = _key(kwargs, settings.KEY), ours
            for key in problem.keys:
                key_node, node = (node.entries or {}).get(key, (key_node, node))
            if not node.has_placeholder() or problem.is_stray_key:
                message = f"{problem.message} Until then, serve_ext ignores it."
                if problem.reading:
                    start = (*router_config.path, "request_router_kwargs")
                    move = (*start, settings.KEY, *problem.keys), (*start, *problem.reading)
                    problem = problem._replace(move=move)
                elif problem.is_stray_key:
                    problem = problem._replace(unfixable="it has no one right name")
                yield _at(key_node, problem._replace(message=message))

    def _application(self, place: Place) -> Iterator[Finding]:
        app = place.node
        path, args = app.get("import_path"), app.get("args")
        if path and args and (path.text or "").startswith(_LLM_BUILDERS):
            for name in _LLM_ARGUMENTS:
                argument = args.get(name)
                for index, llm in enumerate((argument.items or [argument]) if argument else ()):
                    if (section := llm.get("deployment_config")) and section.entries:
                        steps = (
                            "args",
                            name,
                            *([] if llm is argument else [index]),
                            "deployment_config",
                        )
                        yield from self._section(
                            Place("llm_deployment", section, (*place.path, *steps))
                        )

        route = app.get("route_prefix")
        if route and isinstance(prefix := route.value(), str) and not route.has_placeholder():
            for why in ray_schema.route_rejections(prefix):
                yield self._rejected(_key(app, "route_prefix"), why, "route_prefix")

        scaler, deployments = app.get("external_scaler_enabled"), app.get("deployments")
        for deployment in (deployments and deployments.items) or ():
            yield from self._target_utilization(deployment, app)
        yield from self._listed_twice((deployments and deployments.items) or [])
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

    def _listed_twice(self, deployments: list[Node]) -> Iterator[Finding]:
        """Ray applies each entry in turn, so only the keys that both have are lost."""
        later: dict[tuple[str, str], Node] = {}
        for deployment in reversed(deployments):
            name = deployment.get("name")
            if not (name and name.text) or name.has_placeholder():
                continue
            for key, (key_node, value) in (deployment.entries or {}).items():
                if key != "name" and later.setdefault((name.text, key), value) is not value:
                    message = (
                        f"The deployment {name.text:.80} is listed twice. {self._ray} lets the "
                        f"later entry override this one, so this {key:.80} is not in force. "
                        "Merge the two."
                    )
                    yield _at(key_node, Finding("duplicate-key", message))

    def _placement(self, deployment: Node) -> Iterator[Finding]:
        options, bundles = map(deployment.get, ("ray_actor_options", "placement_group_bundles"))
        entries = (options.entries if options else None) or {}
        own = {key: value for key, (_, value) in entries.items() if key != "runtime_env"}
        is_open = any(each and each.has_placeholder() for each in (*own.values(), bundles))
        if (own or bundles) and not is_open:
            values = {key: value.value() for key, value in own.items()} if entries else None
            for key, why in ray_schema.placement_rejections(values, bundles and bundles.value()):
                yield self._rejected(_key(deployment, key), why, key)

    def _target_utilization(self, deployment: Node, app: Node) -> Iterator[Finding]:
        """Report only the faults that the YAML proves.

        Where it is silent, the code may autoscale.
        """
        ours = deployment.get("request_router_config", "request_router_kwargs", settings.KEY)
        section = ours and ours.get("autoscaling")
        if not (section and (target := section.get("target_utilization")) and target.value()):
            return
        given = deployment.get("autoscaling_config")
        replicas = deployment.get("num_replicas")
        is_auto = replicas is not None and (replicas.text == "auto" or replicas.has_placeholder())
        is_off = given is not None and given.value() is None and not is_auto
        policies = deployment.get("autoscaling_config", "policy"), app.get("autoscaling_policy")
        functions = (each and each.get("policy_function") for each in policies)
        has_policy = any(each and each.text != ray_schema.DEFAULT_POLICY for each in functions)
        if why := scaling.conflict(not is_off, has_policy):
            yield _at(_key(section, "target_utilization"), Finding("invalid-option", why))

    def _clashes(self, apps: list[Node]) -> Iterator[Finding]:
        # Not left to Ray's model, whose check is quadratic and names no line.
        for key, default in (("name", "default"), ("route_prefix", "/")):
            taken = set()
            for app in apps:
                node = app.get(key)
                value = node.value() if node else default
                if app.entries and isinstance(value, str) and not is_placeholder(value):
                    if value in taken:
                        why = f"two applications have the {key} {value!r:.80}"
                        yield self._rejected(_key(app, key) if node else app, why)
                    taken.add(value)


def _anchors_after(offset: int, node: Node) -> Iterator[Node]:
    """Yields the anchors that this value defines. What an alias brings in stands earlier."""
    if node.offset > offset:
        yield from [node] if node.anchored else []
        for child in node.children():
            yield from _anchors_after(offset, child)


def _at(node: Node, finding: Finding) -> Finding:
    return finding._replace(offset=node.offset)


def _key(mapping: Node, key: str) -> Node:
    return (mapping.entries or {})[key][0]
