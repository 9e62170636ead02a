"""The search, and the answer that it gives, on a simulated app."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from serve_ext._load import target
from serve_ext._load.sender import Answers
from serve_ext._ray.commands.deployer import Batched, Written
from serve_ext._ray.commands.probe import Figures, Ran
from serve_ext._terminal import CannotRun, OutOfTime
from serve_ext._tune import report
from serve_ext._tune.bench import Run
from serve_ext._tune.model import Station
from serve_ext._tune.search import Search

SECONDS, OWN_SIZE = 2, 32


def cost(size):
    return 0.04 + 0.005 * size


class Simulated:
    """One batched model. Batches above `fits` fail, and no more than `sends` a second arrive."""

    def __init__(self, fits=math.inf, sends=math.inf, most_replicas=math.inf, keeps_size=False):
        self._fits, self._sends, self._most_replicas = fits, sends, most_replicas
        self.allowed_s, self.spent_s = math.inf, 0
        functions = {"predict": Batched(OWN_SIZE, 0.01, keeps_size)}
        written = {"Model": Written(True, 5, functions, {}, None, {})}
        self.rig = SimpleNamespace(deployments=written, is_local=False, room_for=lambda _: math.inf)

    def left_s(self):
        return self.allowed_s - self.spent_s

    def _spend(self, seconds):
        if seconds > self.left_s():
            self.spent_s = self.allowed_s
            raise OutOfTime
        self.spent_s += seconds

    def _size(self, plan):
        if plan is None:
            return 5
        choice = plan["Model"]
        return min(choice.limit, choice.functions["predict"].max_batch_size or OWN_SIZE)

    def saturate(self, plan, clients, seconds, group=1):
        self._spend(seconds)
        size = min(self._size(plan), max(1, clients // 2))
        rate = min(size / cost(size), self._sends)
        return self._run(rate, size, [clients / rate] * round(rate * SECONDS))

    def offer(self, plan, rate, seconds, late_s):
        self._spend(seconds)
        size, replicas = self._size(plan), plan["Model"].replicas if plan else 1
        servers = min(replicas, self._most_replicas)
        station = Station({1: cost(1), size: cost(size)}, servers, size=size)
        slowed_s = math.inf if rate > self._sends else 0
        latencies_s = station.latencies_s(rate, round(rate * (seconds or 60)))
        run = self._run(rate, size, [each + slowed_s for each in latencies_s])
        return run._replace(seconds=seconds)

    def _run(self, rate, size, latencies_s):
        count = len(latencies_s)
        answers = Answers(latencies_s if size <= self._fits else [math.inf] * count, [], "No room.")
        figures = Figures(count, 0, {"predict": Ran(count, count / size, cost(size), 1)})
        times = dict.fromkeys(("router", "replica", "code", "downstream"), 0)
        times["model"] = 1000 * latencies_s[0]
        reports = {"Model": {"time_ms": times, "blocks_loop_ms": None, "requests": None}}
        outside_share = float(rate >= self._sends)
        return Run(rate, answers, SECONDS, 0, outside_share, {"Model": figures}, reports, "Model")


def tuned(bench, rate=500, within_s=0.3):
    outcome = Search(bench, rate, within_s, lambda _: None).run()
    answer = report.describe(outcome, target.read("module:app", None), bench.rig.deployments)
    return answer, answer["deployments"][0], outcome.plan


def test_the_replicas_are_enough_and_a_quarter_fewer_are_not():
    answer, model, plan = tuned(bench := Simulated(), rate=1000)
    assert answer["met"]
    assert answer["tuned"]["rps"] > 1.5 * answer["stock"]["rps"]
    assert bench.offer(plan, 1000, 0, 0).p99_s <= 0.3
    fewer = {"Model": replace(plan["Model"], replicas=model["replicas"] * 3 // 4)}
    assert bench.offer(fewer, 1000, 0, 0).p99_s > 0.3
    (entry,) = yaml.safe_load(answer["yaml"])["applications"][0]["deployments"]
    assert entry["num_replicas"] == model["replicas"]
    assert f"max_batch_size: {model['functions']['predict']['max_batch_size']}" in answer["yaml"]


@pytest.mark.parametrize(
    ("bench", "within_s", "problem"),
    [
        (Simulated(), 0.03, "The target cannot be met."),
        (Simulated(sends=30), 0.3, "The load generator is the limit."),
        (Simulated(most_replicas=1), 0.3, "The target was not met."),
    ],
    ids=["too slow", "too few sent", "something shared"],
)
def test_a_miss_is_explained_and_comes_with_the_best_reached(bench, within_s, problem):
    answer, model, _ = tuned(bench, within_s=within_s)
    assert not answer["met"]
    assert answer["problem"].startswith(problem)
    assert answer["problem"] in report.render(answer, within_s)
    assert (model["per_replica_rps"] > 0) == (within_s > cost(1))


def test_a_fleet_that_this_machine_cannot_load_is_confirmed_in_part():
    (answer, model, _), (_, with_room, _) = (
        tuned(Simulated(sends=600), 1000),
        tuned(Simulated(), 1000),
    )
    assert answer["met"]
    assert answer["confirmed"]["rps"] < 600
    assert "cannot carry the whole load" in answer["notes"][0]
    assert model["replicas"] - with_room["replicas"] in (0, 1)


def test_a_capacity_that_was_measured_too_low_does_not_cap_the_answer():
    class Unlucky(Simulated):
        def saturate(self, *args, **kwargs):
            run = super().saturate(*args, **kwargs)
            return run._replace(rate=0.6 * run.rate)

    assert tuned(Unlucky())[0]["tuned"]["rps"] > 0.9 * tuned(Simulated())[0]["tuned"]["rps"]


def test_a_long_p99_does_not_pass_a_rate_that_cannot_last():
    _, model, _ = tuned(Simulated(), within_s=20)
    size = model["functions"]["predict"]["max_batch_size"]
    assert 0.9 < model["per_replica_rps"] / (size / cost(size)) <= 1.001


def test_a_size_that_has_failed_is_not_advised():
    answer, model, _ = tuned(Simulated(fits=6))
    assert (answer["met"], model["functions"]["predict"]["max_batch_size"]) == (True, 6)


def test_an_app_that_always_fails_is_not_tuned():
    with pytest.raises(CannotRun, match=r"one request at a time\. No room"):
        tuned(Simulated(fits=0))


def test_a_queue_that_chooses_its_size_keeps_it_and_gets_calls_to_choose_from():
    _, model, _ = tuned(Simulated(keeps_size=True))
    assert "max_batch_size" not in model["functions"]["predict"]
    assert model["max_ongoing_requests"] > 0.3 * model["per_replica_rps"]


@pytest.mark.parametrize("seconds", [3, 8, 15, 25, 40, 60, 120])
def test_any_time_that_is_allowed_gives_the_best_answer_so_far(seconds):
    (bench := Simulated()).allowed_s = seconds
    answer, model, _ = tuned(bench)
    assert model["replicas"] * model["per_replica_rps"] > 0.8 * 500
    assert answer["met"] or answer["problem"].startswith("The time ran out")
    assert answer["met"] or seconds < 60
    assert "num_replicas" in report.render(answer, 0.3)
