"""Gathers the doctor's facts from a running cluster. Changes nothing there."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.generated import serve_pb2

from serve_ext._core.protocol import TOKEN
from serve_ext._core.settings import DEFAULTS, salvage
from serve_ext._doctor.facts import Application, Cluster, Deployment, Pending, Process
from serve_ext._hooks import Mismatch
from serve_ext._ray import app_limits, marker, profile, targets
from serve_ext._ray.commands import inside
from serve_ext._ray.commands.connection import joined
from serve_ext._ray.controller import target_of
from serve_ext._terminal import CannotRun

_PROCESS_START_S = 5.0


def gather(address: str, timeout_s: float) -> Cluster:
    try:
        for target in targets.DOCTOR:
            target.resolve()
    except Mismatch as error:
        raise CannotRun(
            f"The doctor cannot read Ray {ray.__version__}: it {error}. Upgrade serve_ext."
        ) from None
    with joined(address, timeout_s):
        return look(timeout_s)


def look(timeout_s: float, only: str | None = None) -> Cluster:
    """At the cluster that this process has joined, or at `only` one of its apps."""
    try:
        controller = ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE)
    except ValueError:
        raise CannotRun("Ray is up, but Serve is not. Deploy an app first.") from None
    questions = [
        controller.list_deployments_internal.remote(),
        controller._all_running_replicas.remote(),
        controller.get_proxies.remote(),
        controller.get_app_configs.remote(),
        controller.list_serve_statuses.remote(),
        controller.get_serve_instance_details.remote(),
    ]
    try:
        infos, replicas, proxies, app_configs, statuses, details = ray.get(
            questions, timeout=timeout_s
        )
    except ray.exceptions.RayError as error:
        raise CannotRun(
            f"Serve's controller gave no answer within {timeout_s:g} s "
            f"({type(error).__name__}). Read its log, or try again with a longer --timeout."
        ) from None

    infos = {key: each for key, each in infos.items() if only in (None, key.app_name)}
    actors = {"controller": controller}
    actors |= {f"proxy on node {node[:8]}": proxy for node, proxy in proxies.items()}
    names = {
        key: [f"replica {r.replica_id.unique_id}" for r in replicas.get(key, ())] for key in infos
    }
    in_java = []
    for key in infos:
        for name, running in zip(names[key], replicas.get(key, ()), strict=True):
            if running.is_cross_language:
                in_java.append(name)
                continue
            actors[name] = None
            with suppress(ValueError):  # It has died since.
                actors[name] = running.get_actor_handle()
    processes = _look_inside(actors, timeout_s)
    processes |= {name: Process(name) for name in in_java}
    free = ray.available_resources()
    return Cluster(
        controller=processes["controller"],
        proxies=[process for name, process in processes.items() if name.startswith("proxy")],
        deployments=[
            replace(
                _deployment(key, info, route, app_configs.get(key.app_name)),
                replicas=[processes[name] for name in names[key]],
                pending=_pending(details["applications"].get(key.app_name), key.name, free),
            )
            for key, (info, route) in infos.items()
        ],
        applications=[app for app in map(_application, statuses) if only in (None, app.name)],
    )


def _application(serialized: bytes) -> Application:
    overview = serve_pb2.StatusOverview.FromString(serialized)
    status = serve_pb2.ApplicationStatus.Name(overview.app_status.status)
    # A traceback ends with its cause.
    messages = [overview.app_status.message]
    messages += [each.message for each in overview.deployment_statuses.deployment_status_infos]
    ends = (message.strip().splitlines()[-1] for message in messages if message.strip())
    return Application(overview.name, status.removeprefix("APPLICATION_STATUS_"), " ".join(ends))


def _pending(app: Any, name: str, free: dict[str, float]) -> Pending:
    if not (details := (app or {}).get("deployments", {}).get(name)):
        return Pending()
    states = Counter(each["state"] for each in details["replicas"])
    new = [each for each in details["replicas"] if each["state"] == "STARTING"]
    ages_s = [time.time() - each["start_time_s"] for each in new]
    needs = {key: amount for key, amount in details["required_resources"].items() if amount}
    lacking = {key: amount for key, amount in needs.items() if free.get(key, 0) < amount}
    # One that has taken the last of a resource learns its node only once its process is up.
    unplaced = (age_s for each, age_s in zip(new, ages_s, strict=True) if not each.get("node_id"))
    unschedulable = sum(age_s > _PROCESS_START_S for age_s in unplaced) if lacking else 0
    is_replacing = details["status"] == "UPDATING" and states["STOPPING"]
    return Pending(
        unschedulable=unschedulable,
        starting=len(new) - unschedulable + states["RECOVERING"],
        updating=states["UPDATING"] + (states["STOPPING"] if is_replacing else 0),
        age_s=max(ages_s, default=0),
        lacking=lacking,
    )


def _deployment(key: Any, info: Any, route: str | None, app_config: Any) -> Deployment:
    config = info.deployment_config
    limit = config.max_ongoing_requests
    note = marker.read_note(config)
    differs_from_code = note.get("limit", limit) != limit
    if marker.has_users_limit(config):
        # The latest Serve config may have failed to deploy, so it counts only if it agrees.
        is_in_config = any(
            (each.name, each.max_ongoing_requests) == (key.name, limit)
            for each in getattr(app_config, "deployments", ())
        )
        set_by = "config" if is_in_config or differs_from_code else "code"
    else:
        set_by = "serve_ext" if differs_from_code else "default"
    return Deployment(
        application=key.app_name,
        name=key.name,
        imported=marker.is_marked(config),
        has_route=route is not None,
        limit=limit,
        limit_set_by=set_by,
        on_default_target=app_limits.on_default_target(config),
        replicas=[],
        is_python=config.needs_pickle(),
        target_utilization=target_of(key.name, config),
        limit_in_code=note.get("limit"),
        maps_lists=note.get("maps", False),
        why_kept=app_limits.why_kept(key.name, config),
        settings=salvage(profile.raw(config))[0] if config.needs_pickle() else DEFAULTS,
    )


def _look_inside(actors: dict[str, Any], timeout_s: float) -> dict[str, Process]:
    with inside.sent_by_value():
        asked = {
            name: actor.__ray_call__.remote(inside.look, TOKEN)
            for name, actor in actors.items()
            if actor
        }
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=timeout_s)

    def result(name: str) -> Process:
        try:
            return Process(name, seen=ray.get(asked[name], timeout=0))
        except ray.exceptions.GetTimeoutError:
            return Process(name, problem=f"gave no answer within {timeout_s:g} s")
        except (KeyError, ray.exceptions.RayActorError):
            return Process(name, problem="has died or is unreachable")
        except ray.exceptions.RayError as error:
            return Process(name, problem=f"could not be read ({type(error).__name__})")

    return {name: result(name) for name in actors}
