"""Counts the requests that a queue passes over, refuses and serves late."""

from functools import cache, partial
from typing import Any, Literal

from ray.util import metrics

from serve_ext._admission.policy.terms import PRIORITIES
from serve_ext._admission.triage import Outcome, Report
from serve_ext._ray import admission as doctors_view
from serve_ext.extension import contained


def report_for(app: str, deployment: str, queue: Literal["router", "replica", "batch"]) -> Report:
    return partial(_count, (app, deployment, queue))


def _count(where: tuple[str, ...], outcome: Outcome, priority: int) -> None:
    values = (*where, PRIORITIES[priority], outcome)
    doctors_view.counts[values] += 1
    with contained("recording an admission metric"):
        _counter().inc(tags=dict(zip(doctors_view.FIELDS, values, strict=True)))


@cache
def _counter() -> Any:
    description = "Requests passed over, refused or served late."
    return metrics.Counter("serve_ext_admission_requests", description, doctors_view.FIELDS)
