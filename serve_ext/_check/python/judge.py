"""Judges an app's settings together, with those of its YAML laid over them, as a deploy would."""

import graphlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from serve_ext._check.python.model import App, Deployment, Shapes, Spot
from serve_ext._check.python.names import UNKNOWN
from serve_ext._check.source import Source
from serve_ext._check.tree import Node
from serve_ext._core.finding import Finding
from serve_ext._core.settings import KEY, Settings, salvage, unknown_functions
from serve_ext._deploy import limits, scaling
from serve_ext._deploy.keys import no_reconfigure
from serve_ext._ray import schema as ray_schema

_LIMIT, _SCALING = "max_ongoing_requests", "autoscaling_config"
# So many that nothing is found wanting.
_PLENTY = 10**9
# The settings that a finding of each code is about.
_BLAMED = {"invalid-option": (KEY, _SCALING), "target-above-limit": (_SCALING, _LIMIT)}


def judge(
    app: App, has_plugin: bool, config: tuple[Source, Node] | None = None
) -> Iterator[tuple[Spot, Finding]]:
    apps = list(_callees_first(app))
    deployments = {each: each.deployment for each in apps}
    if config:
        yield from _lay_over(deployments, *config)
    # Two may have the same name.
    labels: dict[App, str] = {}
    for each in apps:
        name = deployments[each].settings["name"]
        name = name if isinstance(name, str) else "this deployment"
        labels[each] = f"{name}_{len(labels)}" if name in labels.values() else name
    nodes = [_node(labels[a], deployments[a], [labels[b] for b in a.callees]) for a in apps]
    if has_plugin:
        nodes = [_with_verdict(*each, labels) for each in zip(nodes, apps, strict=True)]
    verdicts = limits.plan(nodes, may_resize=has_plugin)
    for deployment, node in zip(deployments.values(), nodes, strict=True):
        for remark in verdicts[node.name].remarks:
            is_strict = has_plugin and node.options.on_conflict == "error"
            if remark.is_a_conflict and is_strict and not deployment.batches.is_resized:
                message = f"{remark.message} Until then the deploy fails."
                spot = (
                    _line_of(deployment, remark)
                    if remark.obstacle
                    else _where(deployment, _LIMIT, KEY)
                )
                yield spot, Finding("invalid-value", message)
            elif remark.kind == "kept":
                yield _line_of(deployment, remark), Finding("limit-kept", remark.message)
            elif remark.kind in ("conflict", "capped"):
                keys = (_LIMIT, KEY) if node.options.functions else (_LIMIT,)
                yield _where(deployment, *keys), Finding("batch-above-limit", remark.message)
            elif remark.kind == "autoscaling":
                finding = Finding("default-target", remark.message)
                yield _where(deployment, _SCALING, "num_replicas"), finding
        findings = list(_of_scaling(deployment, is_final=config is not None))
        if deployment.lacks_reconfigure and _setting(deployment, "user_config") not in (
            None,
            UNKNOWN,
        ):
            yield _where(deployment, "user_config"), no_reconfigure(node.name)
        if (names := deployment.batches.names) is not None:
            findings += unknown_functions(node.options, names)
        for finding in findings:
            keys = _BLAMED.get(finding.code, (_SCALING, "num_replicas"))
            yield _where(deployment, *keys), finding


def _with_verdict(node: limits.Node, app: App, labels: dict[App, str]) -> limits.Node:
    """Add whether the deployment is plain. Where the file does not show that, nothing is said."""
    callees = None if app.arguments is None else {k: labels[a] for k, a in app.arguments.items()}
    if not (node.batches or node.calls) or not (verdict := app.deployment.read(callees)):
        return node
    return replace(node, obstacle=verdict.obstacle, waits_for=verdict.callees)


def _line_of(deployment: Deployment, remark: limits.Remark) -> Spot:
    """The start of the line that the reading stopped at."""
    source = deployment.origin.source
    if not (remark.obstacle and remark.obstacle.line):
        return deployment.origin
    text = source.lines[line := remark.obstacle.line - 1]
    return Spot(source, source.starts[line] + len(text) - len(text.lstrip()))


def _where(deployment: Deployment, *keys: str) -> Spot:
    """The first of these settings that YAML has written, as it has the last word, or else any."""
    spots = [deployment.spots[key] for key in keys if key in deployment.spots]
    spots.sort(key=lambda spot: spot.source.name.lower().endswith(".py"))
    largest = max(_shapes(deployment), key=lambda each: each[0].size, default=None)
    usual = deployment.spots.get(_LIMIT) or (largest[1] if largest else deployment.origin)
    return spots[0] if spots else usual


def _shapes(deployment: Deployment) -> Shapes:
    is_reconfigured = _setting(deployment, "user_config") is not None
    return deployment.batches.reconfigured if is_reconfigured else deployment.batches.shapes


def _callees_first(app: App) -> Iterable[App]:
    calls, unseen = {}, [app]
    while unseen:
        if (each := unseen.pop(0)) not in calls:
            calls[each] = each.callees
            unseen += each.callees
    return graphlib.TopologicalSorter(calls).static_order()


def _lay_over(
    deployments: dict[App, Deployment], source: Source, application: Node
) -> Iterator[tuple[Spot, Finding]]:
    names = [each.settings["name"] for each in deployments.values()]
    is_whole = UNKNOWN not in names and all(each.is_whole for each in deployments)
    for entry in (application.get("deployments") or application).items or ():
        if not (name := entry.get("name")) or name.text is None or name.has_placeholder():
            continue
        entries = (entry.entries or {}).items()
        settings = {key: _known(value) for key, (_, value) in entries if key != "name"}
        spots = {key: Spot(source, key_node.offset) for key, (key_node, _) in entries}
        kwargs = entry.get("request_router_config", "request_router_kwargs")
        if ours := kwargs and (kwargs.entries or {}).get(KEY):
            spots[KEY] = Spot(source, ours[0].offset)
        # Ray numbers the deployments that share a name.
        stem = re.sub(r"_\d+$", "", name.text)
        is_numbered = names.count(stem) > 1
        for app, deployment in deployments.items():
            own_name = deployment.settings["name"]
            if own_name is UNKNOWN or (is_numbered and own_name == stem):
                deployments[app] = deployment.with_settings(dict.fromkeys(settings, UNKNOWN), spots)
            elif own_name == name.text:
                count = settings.get("num_replicas")
                if type(count) is int and _SCALING not in settings and _autoscales(deployment):
                    yield spots["num_replicas"], scaling.ignored_replicas(count)
                deployments[app] = deployment.with_settings(settings, spots)
        if is_whole and name.text not in names and not is_numbered:
            message = (
                f"{name.text:.80}: the app has no such deployment, so the deploy fails. "
                f"Use one of: {', '.join(map(str, names))}."
            )
            yield Spot(source, name.offset), Finding("invalid-value", message)


def _known(node: Node) -> Any:
    if node.entries is not None:
        return {key: _known(value) for key, (_, value) in node.entries.items()}
    return UNKNOWN if node.has_placeholder() else node.value()


def _setting(deployment: Deployment, key: str, default: Any = None) -> Any:
    return deployment.settings.get(key, deployment.settings.get(UNKNOWN, default))


def _autoscales(deployment: Deployment) -> bool:
    is_auto = _setting(deployment, "num_replicas") == "auto"
    return is_auto or isinstance(_setting(deployment, _SCALING), dict)


def _options_of(deployment: Deployment) -> Settings:
    return salvage(deployment.our_options())[0]


def _node(name: str, deployment: Deployment, calls: list[str]) -> limits.Node:
    limit, count = _setting(deployment, _LIMIT), _setting(deployment, "num_replicas", 1)
    autoscaling = _setting(deployment, _SCALING) or ({} if count == "auto" else None)
    ours, queue = deployment.our_options(), _setting(deployment, "max_queued_requests")
    is_untouched = isinstance(autoscaling, dict) and not (
        autoscaling.keys() & {UNKNOWN, "target_ongoing_requests", "policy"}
    )
    default = ray_schema.load().sections["deployment"].defaults[_LIMIT]
    return limits.Node(
        name,
        limit=default if limit is None else limit if type(limit) is int else _PLENTY,
        limit_set_by_user=limit is not None,
        batches=tuple(shape for shape, _ in _shapes(deployment)),
        calls=tuple(calls),
        max_replicas=count if type(count) is int and count > 0 and not autoscaling else _PLENTY,
        max_queued_requests=queue if type(queue) is int else -1,
        on_default_target=is_untouched and isinstance(ours, dict) and "autoscaling" not in ours,
        options=_options_of(deployment).batching,
        maps_lists=deployment.batches.maps_lists,
    )


def _of_scaling(deployment: Deployment, is_final: bool) -> Iterator[Finding]:
    """Unless the settings are final, YAML may yet add an `autoscaling_config`."""
    autoscaling, count = _setting(deployment, _SCALING), _setting(deployment, "num_replicas")
    is_known = isinstance(autoscaling, dict)
    if is_known and UNKNOWN not in autoscaling:
        values = {**ray_schema.scaling_defaults(count == "auto"), **autoscaling}
        yield from scaling.doubts(values, _setting(deployment, _LIMIT))
    if _options_of(deployment).autoscaling.target_utilization:
        is_off = is_final and autoscaling is None and count not in ("auto", UNKNOWN)
        policy = autoscaling.get("policy") if is_known else None
        function = policy.get("policy_function") if isinstance(policy, dict) else policy
        has_policy = function is not None and function != ray_schema.DEFAULT_POLICY
        if why := scaling.conflict(not is_off, has_policy and policy is not UNKNOWN):
            yield Finding("invalid-option", why)
