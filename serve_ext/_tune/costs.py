"""Measures what each deployment's work costs, by loading one replica of each in a closed loop."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from serve_ext._core.settings import FunctionSettings
from serve_ext._deploy.limits import MOST_SIZED
from serve_ext._terminal import CannotRun
from serve_ext._tune.bench import Bench, Choice, Run
from serve_ext._tune.model import Station

_SECONDS, _LARGEST = 2.0, 256
# The size is doubled until that has gained less than this, twice in a row.
_GAIN = 1.05
# Less of its own work than this may be Serve's, and says nothing of how much can run at once.
_NOTICEABLE_S = 0.005
_MOST_FAILURES = 0.01


class Stage(NamedTuple):
    """One replica of one deployment."""

    # Its requests for each of the app's.
    visits: float
    own: Station
    functions: Mapping[str, Station]
    calls_others: bool

    @property
    def least_s(self) -> float:
        """What a request takes with no other about."""
        stations = [self.own, *self.functions.values()]
        return sum(min(each.calls, 1) * each.seconds(1) for each in stations)


class Costs:
    """The runs so far, by the batch size that each asked for."""

    def __init__(
        self,
        bench: Bench,
        within_s: float,
        say: Callable[[str], None],
        has_time: Callable[[], bool],
    ) -> None:
        self._bench, self._within_s, self._say, self._has_time = bench, within_s, say, has_time
        self._runs: dict[int, Run] = {}
        self._failed_at = math.inf
        # The least size that there was no time for.
        self.stopped_at = math.inf
        self.alone = self._run(clients=1, size=1, wait_s=0)
        if self.alone.answers.failed_share > _MOST_FAILURES:
            raise CannotRun(
                f"The app fails even with one request at a time. {self.alone.answers.latest_error} "
                "Mend the app, or that request."
            )
        say(f"One request at a time takes {1000 * self.alone.answers.percentile_s(50):.0f} ms.")

    def climb(self) -> None:
        size, misses = 1, 0
        while size <= _LARGEST and misses < 2:
            before = self._best_rates()
            if not self._measure(size):
                return
            gains = (rate > _GAIN * before.get(key, 0) for key, rate in self._best_rates().items())
            size, misses = 2 * size, 0 if any(gains) else misses + 1

    def look_above(self, size: int) -> None:
        """The best size may lie between this one and its double."""
        if 2 <= size < _LARGEST:
            self._measure(size * 3 // 2)

    def _measure(self, size: int) -> bool:
        """Measure batches of this size. Returns False if it is no use to try a larger one."""
        if size not in self._runs:
            if not self._has_time():
                self.stopped_at = min(self.stopped_at, size)
                return False
            # With two batches' worth of clients and a long wait, every batch is full.
            run = self._run(2 * size, size, self._within_s)
            if run.answers.failed_share > _MOST_FAILURES:
                self._say(f"With {2 * size} clients, requests fail. {run.answers.latest_error}")
                self._failed_at = min(self._failed_at, size)
                return False
            self._runs[size] = run
            self._say(f"With {2 * size} clients, it serves {run.rate:.0f} requests a second.")
        figures = self._runs[size].figures.values()
        return all(f.run_s < self._within_s for each in figures for f in each.functions.values())

    @property
    def most_ongoing(self) -> int:
        """With more requests in a replica than this, some have failed."""
        if self._failed_at == math.inf:
            return MOST_SIZED
        return max((2 * size for size in self._runs if size < self._failed_at), default=1)

    def stages(self) -> dict[str, Stage]:
        """The deployments that the sample's requests reach, by name."""
        reached = (name for name in self.alone.figures if self._for_a_request(name))
        return {name: self._stage(name) for name in reached}

    def outside_s(self) -> float:
        """What a lone request takes between its stages, and on its way to them."""
        return max(0.0, self.alone.answers.mean_s - sum(s.least_s for s in self.stages().values()))

    def in_transit(self) -> float:
        """How many requests were in Serve's hands at the best rate, by Little's law."""
        run = max(self._every_run(), key=lambda run: run.rate)
        times = (each["time_ms"] for each in run.reports.values() if each["time_ms"])
        inside_ms = max((sum(t.values()) - t["router"] - t["replica"] for t in times), default=0)
        return run.rate * max(0.0, run.answers.mean_s - inside_ms / 1000)

    def _run(self, clients: int, size: int, wait_s: float) -> Run:
        asked = FunctionSettings(max_batch_size=size, batch_wait_timeout_s=wait_s)
        # One that keeps its size may never be full, so the number of clients sizes its batches.
        kept, plan = FunctionSettings(batch_wait_timeout_s=0), {}
        for name, written in self._bench.rig.deployments.items():
            functions = {
                key: kept if f.keeps_size else asked for key, f in written.functions.items()
            }
            plan[name] = Choice(1, MOST_SIZED, functions)
        return self._bench.saturate(plan, clients, _SECONDS, size)

    def _best_rates(self) -> dict[object, float]:
        """The app's, and each function's if it had nothing to wait for."""
        rates: dict[object, float] = {None: max((r.rate for r in self._runs.values()), default=0)}
        for name, stage in self.stages().items():
            for function, station in stage.functions.items():
                rates[name, function] = max(n / s for n, s in station.costs_s.items())
        return rates

    def _every_run(self) -> list[Run]:
        return [self.alone, *self._runs.values()]

    def _for_a_request(self, name: str, function: str | None = None) -> float:
        """The deployment's requests, or the function's calls."""
        figures = [run.figures[name] for run in self._every_run()]
        if function is None:
            count = sum(each.requests for each in figures)
        else:
            count = sum(f.calls for each in figures if (f := each.functions.get(function)))
        return count / sum(len(run.answers.latencies_s) for run in self._every_run())

    def _stage(self, name: str) -> Stage:
        functions = {}
        for function in self._bench.rig.deployments[name].functions:
            ran = [f for r in self._every_run() if (f := r.figures[name].functions.get(function))]
            if ran:
                costs_s = {round(each.calls / each.batches): each.run_s for each in ran}
                calls = self._for_a_request(name, function)
                functions[function] = Station(costs_s, ran[0].concurrent, calls)
        runs = [run for run in self._every_run() if run.reports[name]["time_ms"]]
        calls_others = any(run.reports[name]["time_ms"]["downstream"] for run in runs)
        return Stage(self._for_a_request(name), self._own(name, runs), functions, calls_others)

    def _own(self, name: str, runs: list[Run]) -> Station:
        """Its work outside batches, as servers that together reach the rate that it allows."""
        visits, best = self._for_a_request(name), max(runs, key=lambda run: run.rate)
        alone_s, *later_s = (run.reports[name]["time_ms"]["code"] / 1000 for run in runs)
        figures, reached = best.figures[name], best.rate * visits
        cpu_s = figures.cpu_s - sum(f.batches * f.run_s for f in figures.functions.values())
        each_s = max(cpu_s / max(1, figures.requests), 1e-5)
        if alone_s > _NOTICEABLE_S:
            each_s = max(each_s, (best.reports[name]["blocks_loop_ms"] or 0) / 1000)
            if max(later_s, default=0) > 2 * alone_s:
                # Requests have queued for something of the app's, such as a pool.
                each_s = math.inf
        most = max(reached, 1 / each_s)
        servers = max(1, round(alone_s * most))
        return Station({1: servers / most}, servers, visits)
