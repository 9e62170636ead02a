"""The app that is being tuned, with the replicas, limits and batches that each trial asks for."""

import math
import time
from collections.abc import Mapping
from typing import Any

from serve_ext._core.settings import FunctionSettings
from serve_ext._ray.commands import probe
from serve_ext._ray.commands.rig import Rig

Settings = Mapping[str, tuple[int, int]]


class TuningRig(Rig):
    """It has a route of its own, as the cluster may serve other apps."""

    def __init__(self, is_local: bool, until: float = math.inf) -> None:
        super().__init__(is_local, "tune", until)
        self.url = f"{self._client.root_url}/{self._name}"
        self._settings: Settings | None = {}
        self._marks: dict[str, list[probe.Mark]] = {}
        self._proxies_s: dict[Any, float] = {}

    def deploy(self, settings: Settings | None) -> bool:
        """Replicas and limit by deployment, or None for stock Ray. True if any replica is new."""
        if not self._replicas:
            self._require_room(dict.fromkeys(self.deployments, 1))
        if settings != self._settings:
            self._deploy(self._deployer.deploy.remote(settings))
        before, self._settings = self._replicas, settings
        self._wait_for({name: (settings or {}).get(name, (1, 0))[0] for name in self.deployments})
        return any(
            each not in before.get(n, ()) for n, its in self._replicas.items() for each in its
        )

    def set_functions(self, functions: Mapping[str, Mapping[str, FunctionSettings]]) -> None:
        for name, settings in functions.items():
            self._inside(self._replicas[name], probe.set_functions, settings)

    def begin(self) -> None:
        """What follows is measured from now."""
        replicas = self._replicas if self._settings else {}
        self._marks = {name: self._inside(its, probe.mark) for name, its in replicas.items()}
        self._proxies_s = self._proxies_cpu_s()

    def figures(self) -> tuple[dict[str, probe.Figures], float]:
        """Those of each deployment's first replica, and the CPU seconds of the busiest proxy."""
        figures = {
            name: self._inside(self._replicas[name][:1], probe.since, marks[0])[0]
            or probe.Figures(0, 0, {})
            for name, marks in self._marks.items()
        }
        used_s = (s - self._proxies_s.get(node, s) for node, s in self._proxies_cpu_s().items())
        return figures, max(used_s, default=0)

    def _proxies_cpu_s(self) -> dict[Any, float]:
        proxies = self._proxies()
        used_s = self._inside(list(proxies.values()), lambda _: time.process_time())
        return {node: seconds or 0 for node, seconds in zip(proxies, used_s, strict=True)}
