"""An application as Ray has built it, just before it is deployed."""

from typing import Any


def deployments_of(app: Any) -> list[Any]:
    """Its Python deployments, callees first. They are copies, so they are ours to change."""
    ingress_router = getattr(app, "ingress_request_router_deployment", None)
    every = [*app.deployments, *([ingress_router] if ingress_router else [])]
    return [deployment for deployment in every if deployment._deployment_config.needs_pickle()]
