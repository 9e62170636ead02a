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
    # A head that runs an older release sends no such key.
    if window := deployment.get("window"):
        rows.append(("window", f"{window['value']:g} admitted now; bound: {window['bounded_by']}"))
    if size := deployment.get("mean_bundle_size"):
        rows.append(("bundle", f"{size:g} requests in an actor call"))
    for each in deployment.get("admission", ()):
        counts = "{passed_over} passed over, {refused} refused, {late} served late".format(**each)
        rows.append(("missed", f"{each['priority']} priority, {each['queue']} queue: {counts}"))
    times = []
    if deployment["router_wait_ms"] is not None:
        times.append(f"{deployment['router_wait_ms']:.0f} ms waiting in routers")
    for batch in deployment["batches"]:
        text = f"{batch['function']}: {batch['max_batch_size']} configured"
        if batch["mean_size"] is not None:
            text += f", {batch['size_in_use']:g} in use, {batch['mean_size']:g} reached"
            times.append(
                f"{batch['queue_ms']:.0f} ms waiting in the queue of {batch['function']}, "
                f"{batch['model_ms']:.0f} ms in the model"
            )
        rows.append(("batch", text))
    return [*rows, ("time", ", ".join(times) or "not measured"), ("change", deployment["advice"])]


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
