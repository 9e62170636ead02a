"""Applies the limit policy: to an app as it is built, and again under the controller's YAML."""

import math
from typing import Any, NamedTuple

from ray.serve.handle import DeploymentHandle

from serve_ext import _log
from serve_ext._core.settings import salvage, unknown_functions
from serve_ext._deploy import discovery, limits
from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading import live
from serve_ext._ray import marker
from serve_ext._ray.names import DEFAULT_TARGET_ONGOING_REQUESTS, PyObjScanner
from serve_ext._ray.profile import raw, settings_of

# What stands for the verdict of a note that an earlier release wrote.
_UNREAD = Obstacle("an earlier release built it, and its source has not been read")


def survey(app: Any, deployment: Any) -> dict[str, Any]:
    """What only the code can tell. It is stored as the config's note, which later releases read."""
    definition = deployment.func_or_class
    shapes = list(map(discovery.shape_of, discovery.batch_holders(definition)))
    note = {
        "batches": [[s.name, s.size, s.concurrent, s.counts_requests] for s in shapes],
        "calls": _callees(app, deployment),
        "limit": deployment.max_ongoing_requests,
        "maps": discovery.maps_lists(definition),
    }
    if shapes or note["calls"]:
        arguments = {**dict(enumerate(deployment.init_args)), **deployment.init_kwargs}
        callees = {key: _callee(app, value) for key, value in arguments.items()}
        # A handle inside a list or a dict gets a key that fits no parameter.
        callees |= {f"<{name}>": name for name in note["calls"]}
        obstacle, waits_for = live.read(definition, callees)
        note["verdict"] = {"obstacle": obstacle, "waits for": waits_for}
    return note


def node(name: str, config: Any, note: dict[str, Any]) -> limits.Node:
    by_user = marker.has_users_limit(config)
    scaling = config.autoscaling_config
    verdict = note.get("verdict", {"obstacle": _UNREAD, "waits for": {}})
    return limits.Node(
        name,
        limit=config.max_ongoing_requests if by_user else note["limit"],
        limit_set_by_user=by_user,
        batches=tuple(limits.BatchShape(*fields[:4]) for fields in note["batches"]),
        calls=tuple(note["calls"]),
        max_replicas=(scaling.max_replicas if scaling else config.num_replicas) or 1,
        max_queued_requests=config.max_queued_requests,
        obstacle=verdict["obstacle"] and Obstacle(*verdict["obstacle"]),
        waits_for={name: Obstacle(*why) for name, why in verdict["waits for"].items()},
        on_default_target=on_default_target(config),
        options=settings_of(name, config).batching,
        maps_lists=note.get("maps", False),
    )


def is_unread(name: str, config: Any) -> bool:
    """Whether an earlier release raised its limit, with neither a reading nor consent."""
    note = marker.read_note(config)
    is_raised = config.max_ongoing_requests > note.get("limit", math.inf)
    has_consent = (
        marker.has_users_limit(config) or settings_of(name, config).batching.auto_limit is True
    )
    return is_raised and "verdict" not in note and not has_consent


def why_kept(name: str, config: Any) -> str | None:
    """Why no more requests are admitted than on stock, if that holds a batch back."""
    note = marker.read_note(config)
    if is_unread(name, config):
        return f"{_UNREAD}, so its replicas admit {note['limit']} requests. Deploy it again."
    return str(note["kept"]).removeprefix(f"{name}: ") if note.get("kept") else None


def misnamed(node: limits.Node) -> list[str]:
    found = unknown_functions(node.options, {shape.name for shape in node.batches})
    return [f"{node.name}: {each.message}" for each in found]


class Refusals(NamedTuple):
    """The faults that must fail a deploy."""

    bad_options: list[str]
    conflicts: list[str]


def _plan(
    configs: dict[str, Any], may_raise: bool
) -> tuple[list[limits.Node], dict[str, limits.Verdict]]:
    notes = ((name, config, marker.read_note(config)) for name, config in configs.items())
    nodes = [node(name, config, note) for name, config, note in notes if note]
    return nodes, limits.plan(nodes, may_raise)


def apply(
    configs: dict[str, Any], may_raise: bool, as_built: dict[str, Any] | None = None
) -> Refusals:
    """Set the limits, and log what has not been said already of the app `as_built`."""
    earlier = _plan(as_built or {}, may_raise)[1].values()
    already_said = {each for verdict in earlier for each in verdict.remarks}
    (nodes, verdicts), refusals = _plan(configs, may_raise), Refusals([], [])
    for each in nodes:
        verdict, config = verdicts[each.name], configs[each.name]
        if config.max_ongoing_requests != verdict.limit:
            config.max_ongoing_requests = verdict.limit
        kept = next((remark.message for remark in verdict.remarks if remark.kind == "kept"), None)
        decided = {"follows": verdict.follows, "kept": kept}
        marker.write_note(config, {**marker.read_note(config), **decided})
        refusals.bad_options.extend(misnamed(each))
        for remark in verdict.remarks:
            if remark.is_a_conflict and each.options.on_conflict == "error":
                refusals.conflicts.append(f"serve_ext: {remark.message}")
            elif remark not in already_said:
                (_log.info if remark.kind in ("sized", "hint") else _log.warn)(remark.message)
    return refusals


def _callees(app: Any, deployment: Any) -> list[str]:
    scanner = PyObjScanner(source_type=DeploymentHandle)
    try:
        handles = scanner.find_nodes((deployment.init_args, deployment.init_kwargs))
        return sorted({name for each in handles if (name := _callee(app, each))})
    finally:
        scanner.clear()


def _callee(app: Any, value: Any) -> str | None:
    """A handle to another app may bear the name of one of this app's deployments."""
    is_own = type(value) is DeploymentHandle and value.app_name == app.name
    return str(value.deployment_name) if is_own else None


def on_default_target(config: Any) -> bool:
    scaling = config.autoscaling_config
    if not scaling or scaling.target_ongoing_requests != DEFAULT_TARGET_ONGOING_REQUESTS:
        return False
    if salvage(raw(config))[0].autoscaling.target_utilization:
        return False
    # Under num_replicas="auto", Ray fills the default in as if the user had written it.
    auto = "num_replicas" in config.user_configured_option_names
    chosen = "target_ongoing_requests" in scaling.model_fields_set and not auto
    return not chosen and scaling.policy.is_default_policy_function()
