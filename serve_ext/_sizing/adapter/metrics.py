"""The metric that shows a replica's window."""

from ray.serve import metrics

from serve_ext._sizing.policy.window import Bound
from serve_ext.extension import contained


class WindowMetric:
    """A gauge with one series for each thing that has bounded the window. All but one read 0."""

    def __init__(self) -> None:
        self._gauge = metrics.Gauge("serve_ext_window", "Requests admitted at most.", ("bound",))
        self._shown: Bound | None = None

    def show(self, bound: Bound) -> None:
        shown, self._shown = self._shown, bound
        if bound != shown:
            with contained("recording the window"):
                if shown and shown.reason != bound.reason:
                    self._gauge.set(0, {"bound": shown.reason})
                self._gauge.set(bound.requests, {"bound": bound.reason})
