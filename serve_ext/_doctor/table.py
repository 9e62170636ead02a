"""The doctor's report for a person to read."""

import textwrap
from collections import Counter
from typing import Any

from serve_ext._terminal import printable

_SET_BY = {
    "default": "Ray's default",
    "code": "set in the code",
    "config": "set in the Serve config",
    "serve_ext": "sized by serve_ext",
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
    lines += [printable(problem) for problem in report["problems"]]
    return "\n".join(lines or ["Serve is running, with no deployments."]).rstrip() + "\n"


def _rows(deployment: dict[str, Any]) -> list[tuple[str, str]]:
    limit = deployment["max_ongoing_requests"]
    load = f"{deployment['ongoing_requests']} ongoing on {deployment['replicas']} replica(s)"
    rows = [
        ("plugin", _plugin(deployment["plugin"])),
        ("limit", f"{limit['value']}, {_SET_BY[limit['set_by']]}; {load}"),
    ]
    if measured := deployment["load"]:
        rows.append(("load", _load(measured)))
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
    times = []
    if deployment["router_wait_ms"] is not None:
        age = _ago(deployment["router_wait_age_s"])
        times.append(f"{deployment['router_wait_ms']:.0f} ms waiting in routers{age}")
    for batch in deployment["batches"]:
        text = f"{batch['function']}: {batch['max_batch_size']} configured"
        if batch["mean_size"] is not None:
            text += f", {batch['size_in_use']:g} in use, {batch['mean_size']:g} reached"
            text += (age := _ago(batch["age_s"]))
            times.append(
                f"{batch['queue_ms']:.0f} ms waiting in the queue of {batch['function']}, "
                f"{batch['model_ms']:.0f} ms in the model{age}"
            )
        if batch["isolated_errors"] or batch["extra_runs"]:
            text += "; {isolated_errors} error(s) isolated in {extra_runs} extra run(s)".format(
                **batch
            )
        rows.append(("batch", text))
    return [*rows, ("time", ", ".join(times) or "not measured"), ("change", deployment["advice"])]


def _ago(age_s: float | None) -> str:
    return f" ({age_s:.0f} s ago)" if age_s and age_s >= 1 else ""


def _load(load: dict[str, Any]) -> str:
    if not load["over_s"]:
        return "not measured yet"
    text = f"{load['items_per_s']:g} items/s over {load['over_s']:.0f} s"
    if capacity := load["capacity_items_per_s"]:
        text += f"; a replica can do {capacity:g}"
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
