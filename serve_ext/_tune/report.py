"""The answer, as data, as a table with the YAML to deploy, and as a chart."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import yaml

from serve_ext._core.settings import KEY, merged
from serve_ext._load.target import Target
from serve_ext._ray.commands.deployer import Written
from serve_ext._terminal import printable, table
from serve_ext._tune.bench import Choice, Run
from serve_ext._tune.search import Outcome

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Report = dict[str, Any]


def describe(outcome: Outcome, target: Target, written: Mapping[str, Written]) -> Report:
    """The report as `--format json` prints it. Keys may be added, but never changed."""
    proof, notes = outcome.proof, list(outcome.notes)
    if unused := written.keys() - outcome.plan.keys():
        notes += [f"No request reached {', '.join(sorted(unused))}, which is left as it was."]
    deployments = []
    for name, choice in outcome.plan.items():
        own, seen = written[name], proof and proof.reports[name]["requests"]
        functions = {
            key: each.model_dump(exclude_none=True) for key, each in choice.functions.items()
        }
        stock = {
            key: {"max_batch_size": each.size, "batch_wait_timeout_s": each.wait_s}
            for key, each in own.functions.items()
        }
        notes += [
            f"{key} gets larger batches than its code allows. Check that your largest inputs fit."
            for key, each in functions.items()
            if each.get("max_batch_size", 0) > stock[key]["max_batch_size"]
        ]
        deployments.append(
            {
                "name": name,
                "per_replica_rps": round(outcome.per_replica[name], 1),
                "replicas": choice.replicas,
                "p99_ms": _ms(proof.p99_s) if proof and own.is_ingress else seen and seen["p99_ms"],
                "max_ongoing_requests": choice.limit,
                "functions": functions,
                "stock": {"max_ongoing_requests": own.limit, "functions": stock},
            }
        )
    return {
        "met": outcome.problem is None,
        "problem": outcome.problem,
        "notes": notes,
        "deployments": deployments,
        "confirmed": proof and _point(proof),
        "tuned": {
            "rps": round(outcome.rate, 1) if proof else None,
            "trials": _points(outcome.trials),
        },
        "stock": {
            "rps": outcome.stock_rate and round(outcome.stock_rate, 1),
            "trials": _points(outcome.stock_trials),
        },
        "yaml": _config(outcome, target, written),
    }


def _ms(seconds: float) -> float | None:
    return round(1000 * seconds, 1) if seconds < math.inf else None


def _point(run: Run) -> Report:
    p50_s = run.answers.percentile_s(50)
    return {"rps": round(run.rate, 1), "p50_ms": _ms(p50_s), "p99_ms": _ms(run.p99_s)}


def _points(runs: list[Run]) -> list[Report]:
    return [_point(run) for run in sorted(runs, key=lambda run: run.rate)]


def _config(outcome: Outcome, target: Target, written: Mapping[str, Written]) -> str:
    config, application = copy.deepcopy((target.config, target.application))
    entries = list(application.get("deployments") or ())
    for name, choice in outcome.plan.items():
        entry = {"name": name}
        for each in entries:
            entry |= each if each["name"] == name else {}
        entries = [each for each in entries if each["name"] != name]
        entries.append(_entry(entry, choice, written[name]))
    application["deployments"] = entries
    return yaml.safe_dump(config, sort_keys=False)


def _entry(given: Report, choice: Choice, written: Written) -> Report:
    """A section in YAML replaces the code's whole, so what the code set in it is written again."""
    entry = {key: value for key, value in given.items() if key != "num_replicas"}
    entry |= written.scaled_to(choice.replicas, may_grow=True)
    entry["max_ongoing_requests"] = choice.limit
    if choice.functions:
        functions = {
            key: each.model_dump(exclude_none=True) for key, each in choice.functions.items()
        }
        ours = {"request_router_kwargs": {KEY: {"batching": {"functions": functions}}}}
        entry["request_router_config"] = merged(written.router_config, ours)
    return entry


def render(report: Report, within_s: float) -> str:
    lines = table([("", "stock Ray", "tuned"), *_rows(report, within_s)])
    verdict = "Confirmed by a run at {rps:g} requests a second, whose p99 was {p99_ms} ms."
    said = [report["problem"] or verdict.format(**report["confirmed"]), *report["notes"]]
    return "\n".join([*lines, "", *map(printable, said), "", str(report["yaml"])])


def _rows(report: Report, within_s: float) -> Iterator[tuple[str, str, str]]:
    for each in report["deployments"]:
        stock = each["stock"]
        yield each["name"], "", ""
        limit = "max_ongoing_requests"
        yield f"  {limit}", str(stock[limit]), str(each[limit])
        for function, settings in each["functions"].items():
            for key, value in settings.items():
                yield f"  {function}: {key}", f"{stock['functions'][function][key]:g}", f"{value:g}"
        yield "  requests a second for each replica", "", f"{each['per_replica_rps']:g}"
        yield "  replicas", "", str(each["replicas"])
    label = f"Requests a second within {1000 * within_s:g} ms, on one replica of each"
    rates = (report[key]["rps"] for key in ("stock", "tuned"))
    stock_rate, tuned_rate = ("" if each is None else f"{each:g}" for each in rates)
    yield label, stock_rate, tuned_rate


def draw(report: Report, within_s: float, figure: "Figure") -> None:
    axes = figure.subplots()
    for key, label, colour in ("stock", "stock Ray", "#757575"), ("tuned", "tuned", "#1565c0"):
        trials = [each for each in report[key]["trials"] if each["p99_ms"]]
        for rank, figure_key, style in ("p99", "p99_ms", "o-"), ("p50", "p50_ms", ".:"):
            points = [each["rps"] for each in trials], [each[figure_key] for each in trials]
            axes.plot(*points, style, color=colour, label=f"{label}, {rank}")
    axes.axhline(1000 * within_s, color="#c62828", linewidth=1, label="target for p99")
    axes.set(xlabel="requests a second, on one replica of each deployment", ylabel="latency, ms")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
