"""Both sides, as data, as a table and as a chart."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from serve_ext._compare import runs, worse
from serve_ext._compare.comparison import Comparison, Side
from serve_ext._deploy.limits import CONSENT
from serve_ext._terminal import printable, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Report = dict[str, Any]

_SIDES = {"stock": "stock Ray", "serve_ext": "serve_ext", "with_consent": "with consent"}
_COLOURS = {"stock": "#757575", "serve_ext": "#1565c0", "with_consent": "#2e7d32"}
_EXAMPLES, _ENOUGH_REQUESTS = 3, 100


def describe(comparison: Comparison, to_first_chunk: bool) -> Report:
    """The report as `--format json` prints it. Keys may be added, but never changed."""
    stock, ours, consented = comparison.stock, comparison.ours, comparison.consented
    verdict = comparison.verdict(ours)
    examples = comparison.requests_at(list(verdict.differences)[:_EXAMPLES])
    return {
        "stock": _side(stock),
        "serve_ext": _side(ours),
        "with_consent": (
            {**_side(consented), "answers_differ": len(comparison.verdict(consented).differences)}
            if consented.runs
            else None
        ),
        "answers_differ": len(verdict.differences),
        "answers_compared": verdict.compared,
        "answers_left_out": verdict.left_out,
        "fields_left_out": verdict.varying_fields,
        "differences": [verdict.differences[at].describe(each) for at, each in examples.items()],
        "worse": worse.ways(stock.runs, ours.runs),
        "changed": [
            f"{n}: {each}." for n, seen in ours.reports.items() for each in seen["changes"]
        ],
        "left_alone": list(_left_alone(ours)),
        "consent": [_consent(name, comparison) for name in comparison.needing_consent()],
        "advice": ours.bottleneck["advice"].removeprefix("None: "),
        "load": {**comparison.load._asdict(), "to_first_chunk": to_first_chunk},
        "problem": None,
    }


def _side(side: Side) -> Report:
    errors = [run.latest_error for run in side.runs if run.failed]
    return {
        **runs.figures(side.runs),
        "latest_error": errors[-1] if errors else None,
        "rps_of_each_run": [runs.figures([run])["rps"] for run in side.runs],
        "percentiles_ms": runs.percentiles_ms(side.runs),
    }


def _left_alone(ours: Side) -> Iterator[str]:
    for name, seen in ours.reports.items():
        limit = seen["max_ongoing_requests"]
        kept = f"{name}: max_ongoing_requests stays at {limit['value']}"
        if seen["limit_kept"]:
            yield f"{kept}. {seen['limit_kept']}"
        elif limit["set_by"] in ("code", "config"):
            yield f"{kept}, as you have set it."
        elif limit["set_by"] == "default":
            yield f"{kept}, as no batch needs more."
        for batch in seen["batches"]:
            if batch["keeps_its_wait"]:
                yield f"{name}: {batch['function']} keeps the wait and the size that you gave it."
        for each in seen["plugin"]["off"]:
            yield "{name}: {part} is off, as it {cause}. {cost}".format(name=name, **each)


def _consent(name: str, comparison: Comparison) -> str:
    batches = comparison.ours.reports[name]["batches"]
    gains = [
        f"the batches of {each['function']} grow from {each['mean_size']:g} towards "
        f"{each['max_batch_size']}"
        for each in batches
        if each["mean_size"]
    ]
    gain = ", and ".join(gains) or "it send enough requests at once to fill the batches downstream"
    how = "" if comparison.consented.runs else " --consent measures that."
    return f"{name}: {CONSENT} would let {gain}.{how}"


def is_fine(report: Report) -> bool:
    return not (report["answers_differ"] or report["worse"])


def render(report: Report) -> str:
    load, sides = report["load"], {key: report[key] for key in _SIDES if report[key]}
    heading = (
        f"{load['rate']:g} requests a second" if load["rate"] else f"{load['clients']} clients"
    )
    lines = table([(f"With {heading}", *(_SIDES[key] for key in sides)), *_rows(report, sides)])
    errors = [f"{_SIDES[k]}: {each['latest_error']}" for k, each in sides.items() if each["failed"]]
    sections = {
        "Failures": errors,
        "Answers": [*_answers(report), *report["differences"]],
        "What the plugin changed": report["changed"] or ["Nothing that this load could show."],
        "What it left alone": report["left_alone"],
        "What consent would add": report["consent"],
        "What limits the app now": [report["advice"]],
        "Verdict": list(_verdict(report)),
    }
    for title, texts in sections.items():
        lines += ["", title] * bool(texts)
        for text in map(printable, texts):
            lines += textwrap.wrap(text, 100, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def _rows(report: Report, sides: dict[str, Report]) -> Iterator[tuple[str, ...]]:
    def row(label: str, figures: Iterator[float | None]) -> tuple[str, ...]:
        return label, *("" if each is None else f"{each:,g}" for each in figures)

    until = " to the first chunk" * report["load"]["to_first_chunk"]
    labels = {"rps": "Requests a second", "p50_ms": f"p50{until}, ms", "p99_ms": f"p99{until}, ms"}
    for key, label in {**labels, "cpu_ms": "CPU for a request, ms"}.items():
        yield row(label, (each[key] for each in sides.values()))
    yield "Failed", *(f"{each['failed']} of {each['requests']}" for each in sides.values())
    for name in sorted({name for each in sides.values() for name in each["batch_sizes"]}):
        yield row(f"Mean batch of {name}", (s["batch_sizes"].get(name) for s in sides.values()))


def _answers(report: Report) -> Iterator[str]:
    yield f"{report['answers_differ']} of the {report['answers_compared']} compared differ."
    if report["fields_left_out"]:
        yield (
            f"{report['fields_left_out']} field(s) vary on stock Ray too, and are left out. That "
            f"leaves nothing to compare in {report['answers_left_out']} answer(s)."
        )
    if consented := report["with_consent"]:
        yield f"With consent, {consented['answers_differ']} differ."


def _verdict(report: Report) -> Iterator[str]:
    if report["answers_differ"]:
        yield (
            "Answers differ. If only the last digits of floats do, pass a larger --tolerance. "
            "Otherwise see whether an answer depends on the others in its batch, before you use "
            "the plugin."
        )
    yield from (f"The plugin is worse here. {way}" for way in report["worse"])
    if is_fine(report):
        same = "No answer differs" if report["answers_compared"] else "No answer could be compared"
        ratio = report["serve_ext"]["rps"] / (report["stock"]["rps"] or float("nan"))
        yield f"{same}. With `import serve_ext`, the app serves {ratio:.2f} times stock's rate."
    if report["serve_ext"]["requests"] < _ENOUGH_REQUESTS:
        yield "Few requests ended, so these figures are rough. Give longer --seconds."


def draw(report: Report, figure: "Figure") -> None:
    rates, latencies = figure.subplots(1, 2, width_ratios=(1, 2))
    for key in (key for key in _SIDES if report[key]):
        side, label, colour = report[key], _SIDES[key], _COLOURS[key]
        rates.bar_label(rates.bar(label, side["rps"], color=colour))
        ranks = side["percentiles_ms"][:99]
        latencies.plot(range(1, len(ranks) + 1), ranks, color=colour, label=label)
    rates.set(ylabel="requests a second")
    latencies.set(xlabel="percentile of requests", ylabel="latency, ms", ylim=(0, None))
    latencies.legend()
