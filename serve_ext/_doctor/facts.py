"""What the doctor learns from a cluster, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from serve_ext._core.settings import DEFAULTS, Settings
from serve_ext._deploy.limits import BatchShape


@dataclass(frozen=True)
class Process:
    """A replica, a proxy or the controller, and what the doctor saw inside it."""

    name: str
    # What `inside.look` returned, or else why it returned nothing.
    seen: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The rows of this process's `Stats` that have this name."""
        return [row for row in self.seen.get("stats", ()) if row["name"] == name]

    def functions(self) -> list[dict[str, Any]]:
        """This process's batched functions. Without the plugin, only their settings are known."""
        measured = [each for row in self.rows("batches") for each in row["functions"]]
        return measured or self.seen.get("functions", [])


@dataclass(frozen=True)
class Pending:
    """How many of a deployment's replicas do not serve as its config asks, and why."""

    unschedulable: int = 0
    starting: int = 0
    updating: int = 0
    # Of the one that was asked for first.
    age_s: float = 0
    # What each needs, of the resources of which the cluster has too little free.
    lacking: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Deployment:
    """One running deployment, with its settings and its replicas."""

    application: str
    name: str
    imported: bool
    has_route: bool
    limit: int
    limit_set_by: str
    on_default_target: bool
    replicas: list[Process]
    is_python: bool = True
    # If our policy decides.
    target_utilization: float | None = None
    # What its code and its options say.
    limit_in_code: int | None = None
    maps_lists: bool = False
    # Why the plugin has left its limit alone, if that holds a batch back.
    why_kept: str | None = None
    settings: Settings = DEFAULTS
    pending: Pending = field(default_factory=Pending)

    def batches(self) -> list[dict[str, Any]]:
        return [entry for replica in self.replicas for entry in replica.functions()]

    def rows(self, name: str) -> list[dict[str, Any]]:
        return [row for replica in self.replicas for row in replica.rows(name)]

    def callees(self) -> list[str]:
        return sorted({name for replica in self.replicas for name in replica.seen.get("calls", ())})

    def shapes(self) -> list[BatchShape]:
        by_name = {entry["name"]: entry for entry in self.batches()}
        return [
            BatchShape(name, entry["size"], entry["concurrent"], entry["counts_requests"])
            for name, entry in sorted(by_name.items())
        ]


@dataclass(frozen=True)
class Application:
    """An app's status as Serve gives it, with the cause if something is wrong."""

    name: str
    status: str
    message: str = ""

    @property
    def has_failed(self) -> bool:
        return self.status in ("DEPLOY_FAILED", "UNHEALTHY")


@dataclass(frozen=True)
class Cluster:
    """Every process and deployment of one Serve instance."""

    controller: Process
    proxies: list[Process]
    deployments: list[Deployment]
    applications: list[Application] = field(default_factory=list)

    def processes(self) -> list[Process]:
        replicas = [replica for each in self.deployments for replica in each.replicas]
        return [self.controller, *self.proxies, *replicas]
