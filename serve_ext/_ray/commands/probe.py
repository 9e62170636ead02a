"""Runs inside the replicas of an app that is being tuned."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from serve_ext._core.settings import FunctionSettings
from serve_ext._ray import batching
from serve_ext._ray.this_replica import here


class Ran(NamedTuple):
    """What one batched function has done."""

    calls: int
    batches: int
    # By its cost model, for a batch of their mean size. That leaves a compilation out.
    run_s: float
    concurrent: int


class Figures(NamedTuple):
    """What one replica has done."""

    requests: int
    cpu_s: float
    functions: dict[str, Ran]


Mark = tuple[int, float, dict[str, tuple[int, int, float]]]


def set_functions(_: Any, functions: Mapping[str, FunctionSettings]) -> None:
    """Change batched functions as the option `batching.functions` does, but with no restart."""
    batching.set_functions(functions)


def mark(_: Any) -> Mark:
    """The totals now. The doctor forgets the requests so far."""
    assert here.gauge is not None
    here.gauge.traffic.forget()
    totals = {f.name: (f.calls, f.stats.size.count, f.stats.size.total) for f in batching.in_use()}
    return here.gauge.traffic.ended, time.process_time(), totals


def since(_: Any, earlier: Mark) -> Figures:
    assert here.gauge is not None
    (ended, cpu_s, totals), functions = earlier, {}
    for each in batching.in_use():
        calls, batches, size = totals.get(each.name, (0, 0, 0))
        if batches := each.stats.size.count - batches:
            mean_size = each.tuner.padded((each.stats.size.total - size) / batches)
            if run_s := each.tuner.cost.seconds(mean_size):
                functions[each.name] = Ran(each.calls - calls, batches, run_s, each.concurrency)
    return Figures(here.gauge.traffic.ended - ended, time.process_time() - cpu_s, functions)
