"""The alert rules for Prometheus."""

from typing import NamedTuple

import yaml

_BY = "by (application, deployment)"


class Alert(NamedTuple):
    """One rule. It fires once its query has held for `lasting`."""

    name: str
    query: str
    lasting: str
    summary: str
    remedy: str


def _rate(counter: str, where: str = "") -> str:
    return f"sum {_BY} (rate(ray_{counter}_total{{{where}}}[5m]))".replace("{}", "")


def _share(counter: str, where: str) -> str:
    return f"{_rate(counter, where)} / {_rate(counter)}"


ALERTS = (
    Alert(
        "ServeNearCapacity",
        f"avg {_BY} (ray_serve_ext_capacity_used) > 0.9",
        "10m",
        "uses {{ $value | humanizePercentage }} of its capacity.",
        "Add replicas. `serve-ext doctor` says how many.",
    ),
    Alert(
        "ServeRequestsMostlyWait",
        _share("serve_ext_stage_seconds", 'stage=~"router|replica"') + " > 0.5",
        "10m",
        "has requests spend {{ $value | humanizePercentage }} of their time waiting to be served.",
        "Run `serve-ext doctor`, which names the limit or the replicas that they wait for.",
    ),
    Alert(
        "ServeBatchesCutShort",
        _share("serve_ext_batches", 'reason="limit"') + " > 0.5",
        "30m",
        "starts {{ $value | humanizePercentage }} of its batches short, as it admits no more.",
        "Run `serve-ext doctor` for the line that raises max_ongoing_requests.",
    ),
    Alert(
        "ServeRefusesRequests",
        "({} > 0 or {}) > 0.01 * {}".format(
            _rate("serve_ext_dropped_requests"),
            _rate("serve_ext_admission_requests", 'outcome="refused"'),
            _rate("serve_ext_timed_requests"),
        ),
        "5m",
        "turns away {{ $value | humanize }} requests a second.",
        "Add replicas, or raise max_queued_requests or the requests' budgets.",
    ),
    Alert(
        "ServeReplicaEjected",
        f"max {_BY} (max_over_time(ray_serve_ext_ejected_replicas[1m])) > 0",
        "5m",
        "has {{ $value }} replica(s) that seem broken.",
        "Mend or restart them. `serve-ext doctor` names them, with their latest errors.",
    ),
    Alert(
        "ServeModelsKeepLoading",
        _share("serve_ext_model_requests", 'outcome="waited"') + " > 0.1",
        "15m",
        "has {{ $value | humanizePercentage }} of its requests wait for a model to load.",
        "Raise max_num_models_per_replica, or add replicas.",
    ),
    Alert(
        "ServeModelLoadsFail",
        _rate("serve_ext_model_loads", 'outcome="failed"') + " > 0",
        "10m",
        "fails to load a model.",
        "Read the replica's log, which has the model's id and the error.",
    ),
    Alert(
        "ServeTenantRefused",
        "sum by (application, deployment, tenant) "
        '(rate(ray_serve_ext_tenant_refusals_total{tenant!="other"}[5m])) > 0',
        "10m",
        "refuses requests of the tenant {{ $labels.tenant }}.",
        "It sends more than its share. Raise its weight, or add replicas.",
    ),
)


def rules() -> str:
    who = "{{ $labels.application }}/{{ $labels.deployment }}"
    group = [
        {
            "alert": each.name,
            "expr": each.query,
            "for": each.lasting,
            "labels": {"severity": "warning"},
            "annotations": {"summary": f"{who} {each.summary}", "description": each.remedy},
        }
        for each in ALERTS
    ]
    return yaml.safe_dump({"groups": [{"name": "serve_ext", "rules": group}]}, sort_keys=False)
