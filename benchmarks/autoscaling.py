"""Autoscaling on capacity, beside Ray's default target and the best one set by hand."""

import asyncio
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ray import serve

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster
from testkit.fleet_simulation import Fleet, Model
from testkit.loopback import ROOT

_SIZE, _BATCH_S = 16, 0.5
# Offered load in the capacity of one replica of the faster model, and for how long. A step lasts
# until new replicas have started and have drained the backlog.
_STEPS = ((0.5, 30), (1.75, 100), (0.5, 30))
_SCALING = {
    "max_replicas": 10,
    "metrics_interval_s": 1,
    "look_back_period_s": 8,
    "upscale_delay_s": 6,
    "downscale_delay_s": 6,
}
# At 70% of its capacity, a replica holds about one batch of 11 and half of the next.
_BY_HAND = 17
_DAY_S = 4 * 3600


def _app(slower: int, style: str):
    scaling = {**_SCALING, **({"target_ongoing_requests": _BY_HAND} if style == "hand" else {})}
    options = {"autoscaling_config": scaling, "ray_actor_options": {"num_cpus": 0.1}}
    if style != "serve_ext":
        options["max_ongoing_requests"] = 2 * _SIZE
    app = apps.batched(lambda _: slower * _BATCH_S, _SIZE, **options)
    if style == "serve_ext":
        on_capacity = serve_ext.options(autoscaling={"target_utilization": 0.7})
        app = on_capacity(app._bound_deployment).bind()
    return app


def _replicas() -> int:
    (status,) = serve.status().applications["default"].deployments.values()
    return sum(status.replica_states.get(state, 0) for state in ("STARTING", "RUNNING"))


async def _through_the_steps(handle) -> list[int]:
    """The replicas in each second."""
    counts, loads, start = [], [], time.monotonic()
    for times, seconds in _STEPS:
        offer = load.fixed_rate(
            load.by_handle(handle), times * _SIZE / _BATCH_S, seconds, grace_s=60
        )
        loads.append(asyncio.ensure_future(offer))
        for _ in range(seconds):
            await asyncio.sleep(start + len(counts) + 1 - time.monotonic())
            counts.append(await asyncio.to_thread(_replicas))
    for task in loads:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
    return counts


def _draw(
    name: str, unit: str, panels: dict[str, tuple[list[float], dict[str, list[int]]]]
) -> None:
    """Each panel has the load in each second, and each policy's replicas."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    every_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, (offered, counts)) in zip(every_axes, panels.items(), strict=True):
        times = [at / {"seconds": 1, "hours": 3600}[unit] for at in range(len(offered))]
        axes.fill_between(times, offered, color="#e0e0e0", step="post", label="load, in replicas")
        for (label, each), style in zip(counts.items(), (":", "--", "-"), strict=True):
            colour = "#1565c0" if label == "serve_ext" else "#616161"
            axes.step(times, each, style, c=colour, where="post", label=label)
        axes.set(title=title, xlabel=unit, ylabel="replicas")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(ROOT / "docs" / name, dpi=110)


def scaling_steps(cluster: Cluster) -> Iterator[Row]:
    labels = {
        "default": "Ray's default",
        "hand": f"a target of {_BY_HAND}",
        "serve_ext": "serve_ext",
    }
    panels = {}
    for slower, title in ((1, "The model"), (3, "Three times slower")):
        counts = {}
        for style, label in labels.items():
            with cluster.serving(partial(_app, slower, style), style == "serve_ext") as handle:
                counts[label] = asyncio.run(_through_the_steps(handle))
        panels[title] = [slower * times for times, s in _STEPS for _ in range(s)], counts
        end = 0
        for times, seconds in _STEPS:
            end, ideal = end + seconds, math.ceil(slower * times / 0.7)
            default, by_hand, ours = (each[end - 1] for each in counts.values())
            case = f"{title.lower()}, {times}x (ideal {ideal}; Ray's default {default})"
            yield Row(case, "replicas", by_hand, ours, ideal, ideal + (slower > 1), absolute=True)
    _draw("scaling-steps.png", "seconds", panels)


def _day(at: float) -> float:
    return 0.3 + 5.7 * math.sin(math.pi * at / _DAY_S) ** 4


def scaling_day(_: Cluster) -> Iterator[Row]:
    model = Model()
    default, ours = (Fleet(model, _day, target).run(_DAY_S) for target in (None, 0.7))
    most_p95_s = default.p95_s + 2 * model.seconds(model.size)
    by_hand = {
        target: Fleet(model, _day, None, {"target_ongoing_requests": target}).run(_DAY_S)
        for target in (12, 16, 20, 24)
    }
    best = max(target for target, each in by_hand.items() if each.p95_s <= most_p95_s)
    for label, other, most in (
        ("Ray's default", default, 0.5),
        (f"the best target ({best})", by_hand[best], 1.25),
    ):
        hours = (sum(each.replicas) / 3600 for each in (other, ours))
        yield Row(f"a day, against {label}", "replica-hours", *hours, at_most=most)
        pair = other.p95_s, ours.p95_s
        yield Row(f"a day, against {label}", "p95 s", *pair, at_most=most_p95_s, absolute=True)
    counts = {"Ray's default": default, f"a target of {best}": by_hand[best], "serve_ext": ours}
    panel = list(map(_day, range(_DAY_S))), {name: each.replicas for name, each in counts.items()}
    _draw("scaling-day.png", "hours", {"A day's shape in four hours, simulated": panel})


def scaling_fleets(_: Cluster) -> Iterator[Row]:
    model = Model(4, 1.6, 0.1)
    for ideal in (3, 10, 100, 1000):
        settings = {
            "max_replicas": 2 * ideal,
            "initial_replicas": ideal // 2,
            "downscale_delay_s": 60,
        }
        seeds, seconds = (10, 3600) if ideal < 100 else (1, 900)
        run = partial(Fleet, model, lambda _, ideal=ideal: 0.7 * (ideal - 0.5))
        ours = [run(0.7, settings, seed).run(seconds) for seed in range(seeds)]
        by_hand = [
            run(None, {**settings, "target_ongoing_requests": 4}, seed).run(seconds)
            for seed in range(seeds)
        ]
        case = f"a steady load for {ideal} replicas"
        changes = (statistics.mean(each.changes(400) for each in runs) for runs in (by_hand, ours))
        yield Row(case, "changes after 400 s", *changes, at_most=0, absolute=True)
        counts = (statistics.mean(each.replicas[-1] for each in runs) for runs in (by_hand, ours))
        yield Row(case, "replicas", *counts, at_most=1.1 * ideal + 1, absolute=True)
