"""What the doctor learns from a cluster, as plain data."""

from dataclasses import dataclass, field
from typing import Any


class Unreachable(Exception):
    """Nothing could be learned. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Process:
    """A replica, a proxy or the controller, and what the doctor saw inside it."""

    name: str
    # What `serve_ext._doctor.adapter.inside.look` returned, or else why it returned nothing.
    seen: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


@dataclass(frozen=True)
class Deployment:
    """One running deployment, with its settings and its replicas."""

    application: str
    name: str
    imported: bool
    is_ingress: bool
    limit: int
    limit_set_by: str
    on_default_target: bool
    replicas: list[Process]
    is_python: bool = True


@dataclass(frozen=True)
class Cluster:
    """Every process and deployment of one Serve instance."""

    controller: Process
    proxies: list[Process]
    deployments: list[Deployment]

    def processes(self) -> list[Process]:
        replicas = [replica for each in self.deployments for replica in each.replicas]
        return [self.controller, *self.proxies, *replicas]
