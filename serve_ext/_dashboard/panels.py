"""The Grafana dashboard."""

import json
from typing import NamedTuple

from grafanalib import core
from grafanalib._gen import DashboardEncoder

_CHOSEN = 'application=~"$application", deployment=~"$deployment"'
_SOURCE = "${datasource}"
_WHO = "{{application}}/{{deployment}}"
_COLUMNS, _WIDTH, _HEIGHT = 2, 12, 8


class Panel(NamedTuple):
    """One chart, with a query for each legend."""

    title: str
    description: str
    unit: str
    queries: dict[str, str]
    is_stacked: bool = False


def _rate(counter: str, *by: str, where: str = "") -> str:
    labels = ", ".join(("application", "deployment", *by))
    return f"sum by ({labels}) (rate(ray_{counter}{{{_CHOSEN}{where}}}[$__rate_interval]))"


def _gauge(how: str, gauge: str) -> str:
    return f"{how} by (application, deployment) (ray_{gauge}{{{_CHOSEN}}})"


def _mean(histogram: str, *by: str) -> str:
    return " / ".join(_rate(f"{histogram}_{part}", *by) for part in ("sum", "count"))


def _share(counter: str, by: str, of: str) -> str:
    return f"{_rate(counter, by)} / ignoring ({by}) group_left {_rate(of)}"


PANELS = (
    Panel(
        "Capacity used",
        "The load that is offered, over what the replicas can serve. Near 100%, add replicas.",
        "percentunit",
        {_WHO: _gauge("avg", "serve_ext_capacity_used")},
    ),
    Panel(
        "Capacity",
        "The items a second that all the replicas together can serve.",
        "ops",
        {_WHO: _gauge("sum", "serve_ext_capacity")},
    ),
    Panel(
        "Time by stage",
        "Where the mean request spends its time. `serve-ext doctor` says what to change.",
        "s",
        {
            _WHO + " {{stage}}": _share(
                "serve_ext_stage_seconds_total", "stage", of="serve_ext_timed_requests_total"
            )
        },
        is_stacked=True,
    ),
    Panel(
        "Batch fill",
        "The mean batch against max_batch_size, as closely as Ray's buckets tell.",
        "percent",
        {_WHO + " {{function_name}}": _mean("serve_batch_utilization_percent", "function_name")},
    ),
    Panel(
        "Why batches start",
        "If most start at the limit, more requests at once would fill them.",
        "ops",
        {_WHO + " {{reason}}": _rate("serve_ext_batches_total", "reason")},
        is_stacked=True,
    ),
    Panel(
        "Refusals",
        "Requests that ended before reaching a replica, and those that a queue gave up on.",
        "reqps",
        {
            _WHO + " ended in a router": _rate("serve_ext_dropped_requests_total"),
            _WHO + " {{outcome}}, {{queue}} queue": _rate(
                "serve_ext_admission_requests_total", "outcome", "queue"
            ),
        },
    ),
    Panel(
        "Ejected replicas",
        "Replicas that get no requests as they seem broken. The doctor and the log name them.",
        "short",
        {_WHO: _gauge("max", "serve_ext_ejected_replicas")},
    ),
    Panel(
        "Model loads",
        "Loads of multiplexed models. If they go on, add places.",
        "ops",
        {_WHO + " {{outcome}}": _rate("serve_ext_model_loads_total", "outcome")},
    ),
    Panel(
        "Tenants' shares",
        "Each one's part of the model's time. Those without a weight are \"other\".",
        "percentunit",
        {
            _WHO + " {{tenant}}": _share(
                "serve_ext_tenant_seconds_total", "tenant", of="serve_ext_tenant_seconds_total"
            )
        },
        is_stacked=True,
    ),
    Panel(
        "Tenants' refusals",
        "Requests that were refused, by tenant.",
        "reqps",
        {_WHO + " {{tenant}}": _rate("serve_ext_tenant_refusals_total", "tenant")},
    ),
)


def dashboard() -> str:
    source = core.Template("datasource", "prometheus", type="datasource", label="Data source")
    model = core.Dashboard(
        title="Ray Serve with serve_ext",
        uid="serve-ext",
        refresh="30s",
        templating=core.Templating([source, _choice("application"), _choice("deployment")]),
        panels=[_chart(number, panel) for number, panel in enumerate(PANELS)],
    )
    return json.dumps(model.auto_panel_ids().to_json_data(), indent=2, cls=DashboardEncoder) + "\n"


def _choice(label: str) -> object:
    query = f"label_values(ray_serve_ext_capacity_used, {label})"
    return core.Template(
        label,
        query,
        dataSource=_SOURCE,
        default="$__all",
        includeAll=True,
        allValue=".*",
        multi=True,
        refresh=core.REFRESH_ON_TIME_RANGE_CHANGE,
    )


def _chart(number: int, panel: Panel) -> object:
    row, column = divmod(number, _COLUMNS)
    return core.TimeSeries(
        title=panel.title,
        description=panel.description,
        dataSource=_SOURCE,
        unit=panel.unit,
        fillOpacity=30 if panel.is_stacked else 0,
        stacking={"mode": "normal" if panel.is_stacked else "none"},
        gridPos=core.GridPos(h=_HEIGHT, w=_WIDTH, x=column * _WIDTH, y=row * _HEIGHT),
        targets=[
            core.Target(expr=query, legendFormat=legend, refId=chr(ord("A") + at))
            for at, (legend, query) in enumerate(panel.queries.items())
        ],
    )
