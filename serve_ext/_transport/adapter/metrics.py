"""Shows how many requests a replica's bundles hold, in a metric and to the doctor."""

from typing import Any

from ray.serve import metrics

from serve_ext._ray import bundles
from serve_ext._recent import Recent
from serve_ext.extension import contained


class BundleMetric:
    """The sizes of the bundles that have reached this replica."""

    def __init__(self) -> None:
        self._sizes = Recent()
        self._histogram = metrics.Histogram(
            "serve_ext_bundle_size", "Requests in one actor call.", [2**n for n in range(8)]
        )
        bundles.sources.append(self._snapshot)

    def record(self, size: int) -> None:
        self._sizes.add(size)
        with contained("recording a bundle"):
            self._histogram.observe(size)

    def _snapshot(self) -> dict[str, Any] | None:
        sizes = self._sizes
        return {"count": sizes.count, "mean_size": sizes.mean} if sizes.count else None
