"""What a batch queue needs to apply budgets and priorities in the process that it runs in."""

from typing import Any

from ray.serve import context

from serve_ext import _registry
from serve_ext._admission.adapter.metrics import report_for
from serve_ext._admission.triage import Report
from serve_ext.extension import is_marked


def report_if_on(config: Any) -> Report | None:
    """`config` is None outside a replica."""
    if "admission" not in _registry.active_names():
        return None
    if config is None:
        return lambda outcome, priority: None
    replica = context._get_internal_replica_context()
    is_on = is_marked(config, "admission")
    return report_for(replica.app_name, replica.deployment, "batch") if is_on else None
