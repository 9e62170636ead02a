"""Chooses the settings by the model, and finds the rate and the replicas by a few real trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from serve_ext._core.settings import FunctionSettings
from serve_ext._terminal import OutOfTime
from serve_ext._tune import model
from serve_ext._tune.bench import FULL_MACHINE, Bench, Choice, Plan, Run
from serve_ext._tune.costs import Costs, Stage

# The search for a rate ends once it is known to within this factor, or after this many trials.
_CLOSE, _MOST_TRIALS = 1.06, 5
_LONGEST_STEP = 1.3
# A trial should hold this many requests, within these times.
_REQUESTS, _SHORTEST_S, _LONGEST_S = 600, 8.0, 15.0
# The last trial must have only half the late requests that a p99 allows, as another will differ.
_LATE, _LATE_WHEN_CONFIRMING = 0.01, 0.005
# Replicas are taken away only if the rest stay within this share of the time allowed.
_TO_SHRINK = 0.9
_LEAST_LIMIT = 5
# With less time than a whole search takes, trials are shorter in proportion, down to this share.
_WHOLE_SEARCH_S, _BRIEFEST = 240.0, 0.4
# The shares of the time that must be left for costs to be measured further, and the rate.
_AFTER_COSTS, _AFTER_THE_RATE = 0.65, 0.35


@dataclass
class Outcome:
    """The best that was reached."""

    plan: Plan = field(default_factory=dict)
    # What one replica of each serves in time, in its own requests a second.
    per_replica: dict[str, float] = field(default_factory=dict)
    # The app's rate with one replica of each, and the trials that found it.
    rate: float = 0.0
    trials: list[Run] = field(default_factory=list)
    # None if there was no time to measure it.
    stock_rate: float | None = None
    stock_trials: list[Run] = field(default_factory=list)
    # The run that the answer rests on, if there was time for any.
    proof: Run | None = None
    problem: str | None = None
    notes: list[str] = field(default_factory=list)


class Search:
    """For `rate` requests a second, 99% of them within `within_s`."""

    def __init__(
        self,
        bench: Bench,
        rate: float,
        within_s: float,
        say: Callable[[str], None],
        draws_curves: bool = False,
    ) -> None:
        self._bench, self._rate, self._within_s, self._say = bench, rate, within_s, say
        # The search stays near the highest rate, so a chart needs some lower ones too.
        self._lower_shares = (0.3, 0.6) if draws_curves else ()
        self._outcome, self._allowed_s = Outcome(), bench.left_s()
        self._pace = max(_BRIEFEST, min(1.0, self._allowed_s / _WHOLE_SEARCH_S))
        self._is_decided = False

    def run(self) -> Outcome:
        costs = Costs(self._bench, self._within_s, self._say, lambda: self._has(_AFTER_COSTS))
        try:
            self._search(costs)
        except OutOfTime:
            if self._is_decided:
                self._outcome.notes += ["The time ran out before stock Ray had been measured."]
            else:
                self._settle(costs)
        return self._outcome

    def _has(self, share: float) -> bool:
        """Whether that share of the time is left."""
        return self._bench.left_s() >= share * self._allowed_s

    def _settle(self, costs: Costs) -> None:
        """The best answer so far. The model stands in for the trials that have not been run."""
        outcome, stages = self._outcome, costs.stages()
        if not outcome.per_replica:
            outcome.plan, predicted, _ = self._choose(costs)
            outcome.per_replica = {name: predicted[name] * s.visits for name, s in stages.items()}
        if all(outcome.per_replica.values()):
            outcome.plan = self._with({n: math.ceil(x) for n, x in self._loads(stages).items()})
        source = "trials of one replica" if outcome.rate else "a simulation of the measured costs"
        outcome.problem = (
            f"The time ran out before a run had confirmed the answer. It rests on {source}. "
            "Allow more --minutes."
        )

    def _search(self, costs: Costs) -> None:
        outcome = self._outcome
        costs.climb()
        if costs.stopped_at < math.inf:
            outcome.notes += [f"There was no time to try batches of {costs.stopped_at} or more."]
        plan, _, _ = self._choose(costs)
        sizes = {f.max_batch_size or 0 for each in plan.values() for f in each.functions.values()}
        for size in sorted(sizes):
            costs.look_above(size)
        outcome.plan, predicted, capacity = self._choose(costs)

        self._say("Finding what one replica of each serves in time.")
        top = self._saturate(outcome.plan)
        guess = min(predicted.values()) * min(1, top.rate / capacity)
        outcome.rate = self._highest_rate(outcome.plan, guess, top.rate, outcome.trials)
        passed = [run for run in outcome.trials if run.rate == outcome.rate]
        outcome.proof = (passed or [min(outcome.trials, key=lambda run: run.p99_s)])[0]
        self._share_out(costs.stages(), predicted, top)
        if not outcome.rate:
            outcome.problem = (
                f"The target cannot be met. Even at {self._result(outcome.proof)}, and more "
                "replicas would not help. Allow a longer p99, or make the app quicker."
            )
        elif top.is_limited_outside and self._rate > outcome.rate:
            outcome.problem = (
                f"The load generator is the limit. With the proxy, it ran out of CPU at "
                f"{top.rate:.0f} requests a second, before any replica was busy. Tune on a larger "
                "machine, or for a lower rate."
            )
        else:
            if top.is_limited_outside:
                outcome.notes += ["A replica may serve more than this machine was able to send."]
            self._confirm(costs.stages(), top)

        self._is_decided = True
        self._say("Measuring stock Ray, for comparison.")
        top = self._saturate(None)
        outcome.stock_rate = self._highest_rate(
            None, 0.6 * top.rate, top.rate, outcome.stock_trials
        )

    # By the model.

    def _choose(self, costs: Costs) -> tuple[Plan, dict[str, float], float]:
        """Also the app's rate that each stage allows in time, and the most that all can do."""
        stages, chosen, rates, capacities = costs.stages(), {}, {}, {}
        # Each may take longer than a lone request does by the same factor.
        factor = (self._within_s - costs.outside_s()) / sum(s.least_s for s in stages.values())
        for name, stage in stages.items():
            within_s = max(0.0, factor) * stage.least_s
            chosen[name], rates[name] = model.best_settings(stage.own, stage.functions, within_s)
            capacities[name] = min(each.capacity for each in (stage.own, *chosen[name].values()))
        plan, capacity, in_transit = {}, min(capacities.values()), costs.in_transit()
        for name, stage in stages.items():
            written = self._bench.rig.deployments[name].functions
            kept = {function for function in chosen[name] if written[function].keeps_size}
            functions = {
                function: FunctionSettings(
                    max_batch_size=None if function in kept else each.size,
                    batch_wait_timeout_s=each.wait_s,
                )
                for function, each in chosen[name].items()
            }
            # Room for the next batch to fill, and by Little's law for those that are elsewhere.
            room = sum((each.servers + 1) * each.size for each in chosen[name].values())
            most = min(max(self._rate, capacity), capacities[name])
            # A queue that chooses its batches does better the more calls it has to choose from.
            held_s = self._within_s if stage.calls_others or kept else 2 * stage.own.seconds(1)
            elsewhere = stage.visits * (most * held_s + in_transit)
            limit = max(_LEAST_LIMIT, room + round(elsewhere))
            plan[name] = Choice(1, min(limit, costs.most_ongoing), functions)
        return plan, rates, capacity

    def _share_out(self, stages: dict[str, Stage], predicted: dict[str, float], top: Run) -> None:
        """The trials have measured only the bottleneck. The others go by the model."""
        rate = self._outcome.rate
        slowest = min(predicted, key=predicted.__getitem__)
        if top.bottleneck in predicted and not top.is_limited_outside:
            slowest = top.bottleneck or slowest
        for name, stage in stages.items():
            allowed = rate if name == slowest else max(rate, predicted[name])
            self._outcome.per_replica[name] = allowed * stage.visits

    # By trials.

    def _saturate(self, plan: Plan | None) -> Run:
        limits = (plan or self._bench.rig.deployments).values()
        clients = max(each.limit for each in limits) + 2
        return self._bench.saturate(plan, clients, self._pace * _SHORTEST_S / 2)

    def _trial(self, plan: Plan | None, rate: float, longer: float = 1) -> Run:
        seconds = self._pace * longer * max(_SHORTEST_S, min(_REQUESTS / rate, _LONGEST_S))
        run = self._bench.offer(plan, rate, seconds, self._within_s)
        counts = ", ".join(f"{each.replicas} x {name}" for name, each in (plan or {}).items())
        self._say(f"  {counts or 'Stock'}, at {self._result(run)}.")
        return run

    def _result(self, run: Run) -> str:
        failed = run.answers.failed_share
        result = f"{failed:.0%} fail" if failed > _LATE else f"p99 is {1000 * run.p99_s:.0f} ms"
        return f"{run.rate:.{1 if run.rate < 10 else 0}f} requests a second, {result}"

    def _highest_rate(
        self, plan: Plan | None, guess: float, top: float, trials: list[Run]
    ) -> float:
        """Steps until one trial has passed and one has failed, and then bisects.

        `top` is a brief measure of the capacity. A rate above it counts only if so little backlog
        has built up that it could last.
        """
        low, high, rate = 0.0, math.inf, min(max(guess, top / 20), top)
        for tries in range(1, 1 + (_MOST_TRIALS if plan else _MOST_TRIALS - 1)):
            trials.append(run := self._trial(plan, rate))
            allowed_s = min(self._within_s, (_CLOSE - 1) * run.seconds if rate > top else math.inf)
            if run.answers.share_over(allowed_s) <= _LATE:
                low = rate
            else:
                high = rate
            is_hopeless = (
                not low and rate < top / 10 and run.answers.share_over(self._within_s) > 0.5
            )
            is_due = low and not self._has(_AFTER_THE_RATE if plan else _AFTER_THE_RATE / 4)
            if high <= low * _CLOSE or is_hopeless or is_due:
                break
            if high == math.inf:
                # The more time there is to spare, the longer the step.
                rate *= min(max(_CLOSE, math.sqrt(allowed_s / run.p99_s)), _LONGEST_STEP)
            else:
                # Until one has passed, each step down is longer than the last.
                rate = math.sqrt(low * high) if low else rate / 1.15 ** (tries**2)
        trials += [self._trial(plan, share * low, 0.5) for share in self._lower_shares if low]
        return low

    def _confirm(self, stages: dict[str, Stage], top: Run) -> None:
        """Runs the whole fleet, and adds or takes away replicas until it is just enough."""
        outcome, rig = self._outcome, self._bench.rig
        loads = self._loads(stages)
        counts = {name: math.ceil(load) for name, load in loads.items()}
        # What cannot all run here is tried in part, at the same load for each replica.
        by_cpu = FULL_MACHINE * top.rate / max(top.machine_share * self._rate, 1e-9)
        room = by_cpu if rig.is_local else math.inf
        proven, has_grown = None, False
        self._say("Confirming the answer.")
        for _ in range(_MOST_TRIALS):
            share = min(1.0, room, rig.room_for(counts))
            running = {name: max(1, math.floor(share * count)) for name, count in counts.items()}
            share = min(running[name] / counts[name] for name in counts)
            try:
                run = self._trial(self._with(running), share * self._rate, longer=1.5)
            except OutOfTime:
                if proven is None:
                    raise
                break
            busiest = max(counts, key=lambda name: (counts[name] > 1, loads[name] / counts[name]))
            step = math.ceil(counts[busiest] / 8)
            within_s = self._within_s * (_TO_SHRINK if proven else 1)
            if run.answers.share_over(within_s) <= _LATE_WHEN_CONFIRMING:
                outcome.plan, outcome.proof, proven = self._with(counts), run, share
                fewer = counts[busiest] - step
                # Replicas that share a queue each serve more in time, but never above capacity.
                if has_grown or fewer * top.rate <= loads[busiest] * outcome.rate:
                    break
                counts = {**counts, busiest: fewer}
            elif proven:
                break
            elif run.is_crowded and max(running.values()) > 1:
                room = share / 2
            else:
                name = run.bottleneck if run.bottleneck in counts else busiest
                counts = {**counts, name: counts[name] + math.ceil(counts[name] / 8)}
                has_grown = True
        if proven is None:
            outcome.problem = (
                f"The target was not met. With more replicas too, at {self._result(run)}. The "
                f"settings below serve {outcome.rate:.0f} a second in time. Look for something "
                "that the replicas share, such as a database."
            )
        elif proven < 1:
            outcome.notes += [
                f"This machine cannot carry the whole load, so {proven:.0%} of it was confirmed on "
                "that share of the replicas. The proxies need CPU for it too."
            ]

    def _loads(self, stages: dict[str, Stage]) -> dict[str, float]:
        """How many replicas of each the rate keeps busy."""
        each = self._outcome.per_replica
        return {name: self._rate * stage.visits / each[name] for name, stage in stages.items()}

    def _with(self, counts: dict[str, int]) -> Plan:
        return {name: replace(c, replicas=counts[name]) for name, c in self._outcome.plan.items()}
