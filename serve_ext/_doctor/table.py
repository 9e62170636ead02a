"""The doctor's report for a person to read."""

import reprlib
import textwrap
from collections import Counter
from typing import Any

from serve_ext._doctor import models
from serve_ext._doctor.times import PARTS
from serve_ext._terminal import printable

_SET_BY = {
    "default": "Ray's default",
    "code": "set in the code",
    "config": "set in the Serve config",
    "serve_ext": "sized by serve_ext",
}
_CAUSES = {
    "health": "which is not healthy",
    "unschedulable": "whose replicas find no node",
    "updating": "which is being updated",
    "starting": "whose replicas are starting",
    "errors": "whose requests fail",
    "event_loop": "its event loop",
    "limit": "its max_ongoing_requests",
    "code": "its own code",
    "downstream": "its calls to another app",
    "load": "its loads of models",
    "batch_queue": "its wait for a batch",
    "model": "its model",
}


def render(report: dict[str, Any]) -> str:
    lines = []
    for app in report["applications"]:
        if app["status"] != "RUNNING":
            text = f"{app['name']} is {app['status']}. {app['message']}"
            lines += [*textwrap.wrap(printable(text), 100, subsequent_indent="  "), ""]
    for deployment in report["deployments"]:
        lines.append(printable(f"{deployment['application']} / {deployment['name']}"))
        for label, text in _rows(deployment):
            first, rest = f"  {label:<9}", " " * 11
            lines += textwrap.wrap(
                printable(text), 100, initial_indent=first, subsequent_indent=rest
            )
        lines.append("")
    for app in report["applications"]:
        if judged := app["target"]:
            outcome = {True: "met", False: "MISSED", None: "unknown"}[judged["met"]]
            text = f"p99 of {judged['p99_ms']:g} ms for {app['name']}: {outcome}. {judged['why']}"
            lines += textwrap.wrap(printable(text), 100, subsequent_indent="  ")
        if found := app["bottleneck"]:
            lines += [printable(f"Bottleneck of {app['name']}: {_bottleneck(found)}")]
            advice = printable(found["advice"].removeprefix("None: "))
            lines += [*textwrap.wrap(advice, 100, initial_indent="  ", subsequent_indent="  "), ""]
    lines += [printable(problem) for problem in report["problems"]]
    return "\n".join(lines or ["Serve is running, with no deployments."]).rstrip() + "\n"


def _bottleneck(found: dict[str, Any]) -> str:
    if not found["cause"]:
        return "the doctor cannot tell"
    return f"{found['deployment']}, {_CAUSES[found['cause']]}"


def _rows(deployment: dict[str, Any]) -> list[tuple[str, str]]:
    limit = deployment["max_ongoing_requests"]
    load = f"{deployment['ongoing_requests']} ongoing on {deployment['replicas']} replica(s)"
    rows = [
        ("plugin", _plugin(deployment["plugin"])),
        ("limit", f"{limit['value']}, {_SET_BY[limit['set_by']]}; {load}"),
    ]
    for each in deployment["plugin"]["off"]:
        rows.append(("ray", "{part} is off, as it {cause}. {cost}".format(**each)))
    if pending := [f"{n} {why}" for why, n in deployment["pending_replicas"].items() if n]:
        rows.append(("replicas", ", ".join(pending)))
    if (unsent := deployment["waiting"])["requests"] or unsent["failed"]:
        longest = f", the oldest for {unsent['longest_ms']:.0f} ms" if unsent["longest_ms"] else ""
        failed = f"{unsent['failed']} have failed there since a replica last got one"
        rows.append(("waiting", f"{unsent['requests']} in routers{longest}; {failed}"))
    if measured := deployment["load"]:
        rows.append(("load", _load(measured)))
    if why := deployment["limit_kept"]:
        rows.append(("kept", why))
    if window := deployment["window"]:
        rows.append(("window", f"{window['value']:g} admitted now; bound: {window['bounded_by']}"))
    if size := deployment["mean_bundle_size"]:
        rows.append(("bundle", f"{size:g} requests in a message"))
    for each in deployment["ejected"]:
        error = f"; latest error: {each['latest_error']}" if each["latest_error"] else ""
        rows.append(("ejected", f"replica {each['replica']}: {each['why']}{error}"))
    for each in deployment["admission"]:
        counts = "{passed_over} passed over, {refused} refused, {late} served late".format(**each)
        rows.append(("missed", f"{each['priority']} priority, {each['queue']} queue: {counts}"))
    for each in deployment["tenants"]:
        used = (
            "{share_of_time:.0%} of the time, waits {wait_ms:.0f} ms, {refused_share:.0%} refused"
        )
        name = reprlib.repr(each["tenant"]) if each["tenant"] else "(none)"
        rows.append(("tenant", f"{name}: {used.format(**each)}"))
    for batch in deployment["batches"]:
        text = f"{batch['function']}: {batch['max_batch_size']} configured"
        if batch["mean_size"] is not None:
            text += f", {batch['size_in_use']:g} in use, {batch['mean_size']:g} reached"
            text += f", {batch['model_ms']:.0f} ms a batch{_ago(batch['age_s'])}"
        if batch["isolated_errors"] or batch["extra_runs"]:
            text += "; {isolated_errors} error(s) isolated in {extra_runs} extra run(s)".format(
                **batch
            )
        rows.append(("batch", text))
    if held := deployment["models"]:
        rows.append(("models", _models(held)))
    if changes := deployment["changes"]:
        rows.append(("vs stock", "; ".join(changes)))
    if seen := deployment["requests"]:
        rows += [("requests", _requests(seen)), ("time", _time(deployment["time_ms"], seen))]
    else:
        rows.append(("time", "not measured"))
    return [*rows, ("change", deployment["advice"])]


def _models(held: dict[str, Any]) -> str:
    text = "{waited_share:.0%} of requests wait for a load of {load_ms:.0f} ms".format(**held)
    text += f"; {held['loaded']} loaded" + (
        f" in {held['places']} places" if held["places"] else ""
    )
    top = ", ".join(f"{reprlib.repr(each['id'])} on {each['copies']}" for each in held["top"])
    return f"{text}; copies of the most wanted: {top}. {models.HELPS[held['would_help']]}"


def _requests(seen: dict[str, Any]) -> str:
    text = "{per_s:g} a second over {over_s:.0f} s".format(**seen) + _ago(seen["age_s"])
    text += "; {error_rate:.1%} fail".format(**seen)
    text += " ({abandoned_rate:.1%} as their callers left)".format(**seen) * bool(
        seen["abandoned_rate"]
    )
    text += "; p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms".format(**seen)
    return text + (f"; latest error: {seen['latest_error']}" if seen["latest_error"] else "")


def _time(parts: dict[str, float], seen: dict[str, Any]) -> str:
    shown = (f"{parts[name]:.0f} ms {words}" for name, words in PARTS.items() if parts[name] >= 0.5)
    text = f"{seen['mean_ms']:.0f} ms on average: {', '.join(shown) or 'too short to split'}"
    if unseen := seen["unseen_share"]:
        text += f"; for {unseen:.0%} of requests, any wait before the replica is unseen"
    return text


def _ago(age_s: float | None) -> str:
    return f" ({age_s:.0f} s ago)" if age_s and age_s >= 1 else ""


def _load(load: dict[str, Any]) -> str:
    if not load["over_s"]:
        return "not measured yet"
    text = f"{load['items_per_s']:g} items/s over {load['over_s']:.0f} s"
    if capacity := load["capacity_items_per_s"]:
        text += f"; a replica can do {capacity:g}"
    if load["replicas_needed"] is None:
        return f"{text}; too many fail to tell how many replicas are needed"
    return (
        f"{text}; {load['replicas_needed']} replica(s) needed at {load['target_utilization']:.0%}"
    )


def _plugin(plugin: dict[str, Any]) -> str:
    if not plugin["imported"]:
        return "not imported by this app"
    parts = []
    if kinds := Counter(name.split()[0] for name in plugin["active"]):
        parts.append("active in " + ", ".join(f"{kind} ({count})" for kind, count in kinds.items()))
    for state, label in (("inactive", "NOT active in"), ("unknown", "unknown in")):
        if plugin[state]:
            parts.append(f"{label} {', '.join(plugin[state])}")
    return "; ".join(parts)
