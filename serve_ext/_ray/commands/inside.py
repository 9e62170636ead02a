"""Runs inside a replica, a proxy or the controller, for the doctor and `compare`.

This module is sent by value, so it must import nothing of ours: the process may lack the package,
and one that has it must not be activated by being looked at.
"""

import dis
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import cloudpickle
from ray.serve import metrics

_SIZES = "serve_actual_batch_size"


@contextmanager
def sent_by_value() -> Iterator[None]:
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def count_batches(_: Any, token: str) -> tuple[int, dict[str, tuple[int, float]]]:
    """The process's id, and each function's batches with the sum of their sizes.

    Ray's queue tells only a metric of them, so the first call begins to listen to that.
    """
    histogram: Any = metrics.Histogram
    if "counted" not in vars(histogram):
        histogram.counted, observe = {}, histogram.observe

        def count(metric: Any, value: float, tags: Any = None) -> None:
            if tags and metric.info["name"] == _SIZES:
                batches, total = histogram.counted.get(tags["function_name"], (0, 0))
                histogram.counted[tags["function_name"]] = batches + 1, total + value
            observe(metric, value, tags)

        histogram.observe = count
    ours: dict[str, tuple[int, float]] = {}
    for row in _stats(token):
        if row["name"] == _SIZES:
            batches, total = ours.get(row["function_name"], (0, 0))
            ours[row["function_name"]] = batches + row["count"], total + row["total"]
    return os.getpid(), {**histogram.counted, **ours}


def _has_our_release(token: str) -> bool:
    return getattr(sys.modules.get("serve_ext._core.protocol"), "TOKEN", None) == token


def _stats(token: str) -> list[dict[str, Any]]:
    stats = sys.modules.get("serve_ext._core.stats")
    return list(stats.STATS.snapshot()) if stats and _has_our_release(token) else []


def look(actor: Any, token: str) -> dict[str, Any]:
    """A process of another release is seen as one without the plugin."""
    seen: dict[str, Any] = {"extensions": [], "off": [], "stats": _stats(token)}
    if _has_our_release(token):
        seen["extensions"] = sorted(sys.modules["serve_ext._activation"].active)
        seen["off"] = list(map(tuple, sys.modules["serve_ext._activation"].stepped_aside.values()))
    seen["is_haproxy"] = type(actor).__name__ == "HAProxyManager"
    if replica := getattr(actor, "_replica_impl", None):
        seen["ongoing"] = replica._metrics_manager.get_num_ongoing_requests()
        seen["functions"] = _settings(replica._user_callable_wrapper.user_callable)
        seen["calls"] = [callee.name for callee in replica.list_outbound_deployments() or ()]
    return seen


def _settings(served: Any) -> list[dict[str, Any]]:
    """Without the plugin: the batched functions on the instance, its class, and their globals."""
    function_type = type(_settings)
    spaces = [getattr(served, "__dict__", {}), *map(vars, type(served).__mro__)]
    values = [served, *(value for space in spaces for value in list(space.values()))]
    functions: list[Any] = [value for value in values if type(value) is function_type]
    functions += [
        function.__globals__.get(step.argval)
        for function in functions
        for step in dis.get_instructions(function)
        if step.opname == "LOAD_GLOBAL"
    ]
    setters = [
        vars(function).get("set_max_batch_size")
        for function in functions
        if type(function) is function_type
    ]
    return [
        {
            "name": holder.handle_batch_func.__name__,
            "size": int(holder.max_batch_size),
            "concurrent": holder.max_concurrent_batches,
            "counts_requests": holder.batch_size_fn is None,
        }
        for holder in dict.fromkeys(setter.__self__ for setter in setters if setter)
    ]
