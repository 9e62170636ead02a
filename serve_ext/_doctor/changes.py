"""What the plugin does for a deployment that stock Ray would not."""

from collections.abc import Iterator
from typing import Any

from serve_ext._doctor.facts import Deployment


def changes(deployment: Deployment, report: dict[str, Any]) -> Iterator[str]:
    if not deployment.imported:
        return
    if deployment.limit_set_by == "serve_ext":
        yield f"max_ongoing_requests raised from {deployment.limit_in_code} to {deployment.limit}"
    for batch in report["batches"]:
        function, size = batch["function"], batch["size_in_use"]
        if size is not None and size != batch["max_batch_size"]:
            yield f"{function} runs at a learned size of {size:g}, not {batch['max_batch_size']}"
        if batch["reasons"].get("quiet"):
            yield f"{function} stops waiting once calls stop coming"
    if report["mean_bundle_size"]:
        yield "requests travel in bundles"
    if report["router_wait_ms"] is not None and len(deployment.replicas) > 1:
        ejects = ", and eject broken replicas" * report["ejects"]
        yield f"routers keep their own queue{ejects}"
    if report["models"]:
        yield "models are placed by demand, and not unloaded while in use"
    for section, options in deployment.settings.model_dump(exclude_defaults=True).items():
        yield from (f"{section}.{name} is {value}" for name, value in options.items())
