"""The one change that would help each deployment most, and the bottleneck of their app."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from serve_ext._batching.executor import blocking_advice
from serve_ext._core.request import OUT_OF_TIME
from serve_ext._deploy import limits
from serve_ext._doctor import models, target, waiting
from serve_ext._doctor.facts import Cluster
from serve_ext._doctor.times import PARTS

Report = dict[str, Any]

# Waiting for less than this is not worth a change, and nor is a smaller share of failures.
_NOTICEABLE_MS, _NOTICEABLE_ERRORS = 20.0, 0.05
# After this long without a request, the measured times say nothing of the present.
_IDLE_S = 10.0
# Batches of this mean size mostly hold one call, as requests with fewer calls mostly make one.
_ALONE = 1.5
# Replicas that are this busy have nothing to spare.
_FULL = 0.9
# Serve's own work for a request can take up to this much of the event loop.
_SERVES_OWN_MS = 5.0
# These come before any question of time.
_FAULTS = ("health", "unschedulable", "updating", "starting", "errors")
_AGAIN = "Run the doctor again while it has load."
_FOR_MORE = "To see how much more load it can take, run `serve-ext tune`."


class Advice(NamedTuple):
    """`cause` is None where the doctor cannot tell what limits the deployment."""

    cause: str | None
    text: str
    # Where to look next, if the cause is "downstream".
    callee: str | None = None

    @property
    def is_a_change(self) -> bool:
        return not self.text.startswith("None:")


class Adviser:
    """Judges the deployments of one app, each with its callers and callees."""

    def __init__(
        self, cluster: Cluster, application: str, reports: list[Report], p99_ms: float | None
    ) -> None:
        self._app = next((app for app in cluster.applications if app.name == application), None)
        self._deployments = {d.name: d for d in cluster.deployments if d.application == application}
        self._reports = {r["name"]: r for r in reports if r["application"] == application}
        # An app with no route is judged by its slowest deployment.
        ingress = max(
            self._reports,
            key=lambda n: (self._deployments[n].has_route, self._request(n, "p99_ms")),
        )
        self.target = target.judge(self._reports[ingress], p99_ms) if p99_ms else None

    def bottleneck(self) -> Report:
        """It follows the slowest requests down to where their time goes."""
        advised = {name: self.advice(name) for name in self._verdicts}
        # Callees come first, and a caller fails with its callee.
        name = next((n for kind in _FAULTS for n in advised if advised[n].cause == kind), None)
        if name is None:
            name = max(
                advised,
                key=lambda n: (self._request(n, "mean_ms"), advised[n].cause is not None),
            )
            for _ in advised:
                name = advised[name].callee or name
        cause, text, _callee = advised[name]
        if self.target and self.target["met"] and cause not in _FAULTS:
            could = (
                f" To be quicker still: {text}" if advised[name].is_a_change else f" {_FOR_MORE}"
            )
            text = f"None: it meets its target.{could}"
        return {"deployment": name if cause else None, "cause": cause, "advice": text}

    def advice(self, name: str) -> Advice:
        """The first that applies, in order of how much each usually costs."""
        deployment, report, remarks = self._deployments[name], self._reports[name], self._said(name)
        if found := self._for_health(name) or self._for_failures(name) or _for_blocking(report):
            return found
        if deployment.why_kept and self._is_held_back(name):
            return Advice("limit", deployment.why_kept)
        if not deployment.why_kept and (clash := remarks.get("conflict")):
            would_size = not deployment.imported and deployment.limit_set_by == "default"
            alternative = " Or add `import serve_ext`, which sizes it." if would_size else ""
            return Advice("limit", clash.removeprefix(f"{name}: ") + alternative)
        if not deployment.imported:
            fallback = "Its settings show no fault. Add `import serve_ext` to measure its time."
            return Advice(None, remarks.get("autoscaling") or remarks.get("hint") or fallback)
        found, missing = self._for_time(name), report["plugin"]["inactive"]
        if not found.is_a_change and found.cause not in (None, "downstream"):
            found = self._for_lateness(name) or found
        others = [remarks.get("autoscaling")]
        if missing:
            others += [
                f"Install serve_ext, or unset SERVE_EXT_DISABLE, where the {missing[0]} runs."
            ]
        texts = [found.text if found.is_a_change or not any(others) else None, *others]
        return found._replace(text=" ".join(filter(None, texts)))

    # What is broken.

    def _for_health(self, name: str) -> Advice | None:
        deployment, app = self._deployments[name], self._app
        if app and app.has_failed:
            return Advice("health", f"The app is {app.status}, so fix that first: {app.message}")
        if silent := [replica.name for replica in deployment.replicas if replica.problem]:
            return Advice("health", f"Look at {silent[0]}: it is frozen, overloaded or cut off.")
        if ejected := self._reports[name]["ejected"]:
            replica = ejected[0]["replica"]
            return Advice("health", f"Mend or restart replica {replica}, which has been ejected.")
        if (pending := waiting.why_pending(deployment)) and self._lacks_replicas(name):
            return Advice(pending[0], _unserved(self._reports[name]) + pending[1])
        if not deployment.replicas:
            return Advice(None, "No replica is running. If one should be, see `serve status`.")
        if not deployment.is_python:
            why = "it runs in Java, where the plugin does nothing and the doctor cannot look"
            return Advice(None, f"None: {why}. Read its own metrics.")
        return None

    def _lacks_replicas(self, name: str) -> bool:
        """Whether those that are not ready matter, as the others may keep up."""
        deployment, report = self._deployments[name], self._reports[name]
        keeps_up = deployment.replicas and report["time_ms"] and not _queues(report)
        return bool(deployment.pending.unschedulable or not keeps_up)

    def _for_lateness(self, name: str) -> Advice | None:
        """Nothing waits for long, but that is not enough for the target or for the callers."""
        report = self._reports[name]
        if self.target and self.target["met"] is False:
            late = f"The target of {self.target['p99_ms']:g} ms is missed."
        elif (share := report["requests"]["abandoned_rate"]) >= _NOTICEABLE_ERRORS:
            late = f"{share:.0%} of its callers leave before their answer."
        else:
            return None
        if _queues(report):
            return Advice("model", f"{late} Requests wait in bursts. Add replicas for those.")
        work = _largest_work(report)
        smaller = "Lower max_batch_size, or make" if work == "model" else "Make"
        return Advice(
            work,
            f"{late} Requests wait little, and spend {report['time_ms'][work]:.0f} ms "
            f"{PARTS[work]}. {smaller} that quicker, or allow more time.",
        )

    def _for_failures(self, name: str) -> Advice | None:
        """Those that come of waiting are left to what is said of the waiting."""
        seen = self._reports[name]["requests"]
        if not seen or own_failures(seen) < _NOTICEABLE_ERRORS:
            return None
        if seen["latest_error"] in ("HTTP 408", "HTTP 503") or any(
            words in (seen["latest_error"] or "") for words in (OUT_OF_TIME, "BackPressureError")
        ):
            return None
        latest = f" The latest error was {seen['latest_error']}." if seen["latest_error"] else ""
        text = f"{seen['error_rate']:.0%} of its requests fail.{latest}"
        return Advice("errors", f"{text} Mend that first: its log has the traceback.")

    # What its settings say.

    @cached_property
    def _verdicts(self) -> dict[str, limits.Verdict]:
        nodes = [
            limits.Node(
                name,
                each.limit,
                batches=tuple(each.shapes()),
                calls=tuple(each.callees()),
                max_replicas=len(each.replicas) or 1,
                on_default_target=each.on_default_target,
                maps_lists=each.maps_lists or self._makes_many_calls(name),
            )
            for name, each in self._deployments.items()
        ]
        return limits.plan(nodes, may_resize=False)

    def _said(self, name: str) -> dict[str, str]:
        return {remark.kind: remark.message for remark in self._verdicts[name].remarks}

    def _is_held_back(self, name: str) -> bool:
        """Whether its limit may cost anything, as requests wait here or at a caller."""
        callers = [each for each in self._reports if name in self._callees(each)]
        timed = [self._reports[each] for each in (name, *callers) if self._reports[each]["time_ms"]]
        return not self._reports[name]["time_ms"] or any(map(_queues, timed))

    def _makes_many_calls(self, name: str) -> bool:
        """Whether the figures show several calls for each request, as `asyncio.gather` makes."""
        report, rate = self._reports[name], self._request(name, "per_s")
        sizes = [each["mean_size"] or 0 for each in report["batches"]]
        rates = [self._request(callee, "per_s") for callee in self._callees(name)]
        is_larger = max(sizes, default=0) > self._deployments[name].limit
        return is_larger or 0 < _ALONE * rate < max(rates, default=0)

    # Where its time goes.

    def _for_time(self, name: str) -> Advice:
        report = self._reports[name]
        load, times = report["load"], report["time_ms"]
        if load and (load["idle_s"] or 0) >= _IDLE_S:
            return Advice(None, f"None: it has been idle for {load['idle_s']:.0f} s. {_AGAIN}")
        if not times:
            if report["ongoing_requests"]:
                held = "It holds requests, but none has ended. See if its code hangs."
                return Advice(None, _unserved(report) + held)
            why = "it has had no request yet" if load else "nothing has been measured"
            return Advice(None, f"None: {why}. {_AGAIN}")
        if gain := next(filter(None, map(_for_tuning, report["batches"])), None):
            return gain
        if (held := report["models"]) and held["would_help"] == "places":
            waits = f"{held['waited_share']:.0%} of its requests wait for a model to load."
            return Advice("load", f"{waits} {models.HELPS['places']}")
        work = _largest_work(report)
        if work == "downstream":
            return self._for_downstream(name)
        return self._for_code(name) if work == "code" else self._for_the_model(name)

    def _for_downstream(self, name: str) -> Advice:
        times = self._reports[name]["time_ms"]
        spent = f"{times['downstream']:.0f} ms of each request"
        # A callee that has ended no request has no times, however long its callers wait.
        silent = (each for each in self._callees(name) if _is_silent(self._reports[each]))
        if callee := next(silent, None):
            return Advice("downstream", f"None: {spent} go to {callee}. Look at that.", callee)
        if not (callee := self._slowest_callee(name)):
            return Advice("downstream", f"{spent} go to calls to another app. Look at that app.")
        # A callee whose limit was kept would only hold back what this one let in.
        has_room = not (self._deployments[callee].why_kept or self._is_congested(callee, {name}))
        if _queues(self._reports[name]) and has_room:
            why = f"{callee} has room, but these wait {_waiting_ms(times):.0f} ms for a slot."
            return Advice("limit", f"{why} Set max_ongoing_requests={self._limit_needed(name)}.")
        return Advice("downstream", f"None: {spent} go to downstream calls. See {callee}.", callee)

    def _for_code(self, name: str) -> Advice:
        deployment, report = self._deployments[name], self._reports[name]
        times = report["time_ms"]
        spent = f"own code takes {times['code']:.0f} ms of each request"
        spent += ", outside its batches" * bool(report["batches"])
        if not _queues(report):
            if times["code"] <= _NOTICEABLE_MS:
                return _little_waiting("code", report)
            return Advice("code", f"Its {spent}, and little else does. Make that quicker.")
        at_once = round(report["window"]["value"]) if report["window"] else deployment.limit
        needed = self._limit_needed(name)
        return Advice(
            "code",
            f"Its {spent}, and only {at_once} at a time may run that in a replica. If it waits, as "
            f"on a database, and more are safe, set max_ongoing_requests={needed}. "
            f"Otherwise make it quicker, or add replicas.{_needs(report)}{_unseen(report)}",
        )

    def _for_the_model(self, name: str) -> Advice:
        report, hint = self._reports[name], self._said(name).get("hint")
        times, load, window = report["time_ms"], report["load"], report["window"]
        busiest = max(report["batches"], key=lambda batch: batch["model_ms"] or 0)
        outside_ms, queue_ms = _waiting_ms(times), times["batch_queue"]
        if not (_queues(report) or outside_ms + queue_ms > max(_NOTICEABLE_MS, times["model"])):
            return _little_waiting("model", report)
        reason = max(busiest["reasons"], key=busiest["reasons"].get, default="")
        # Below the ceiling, it is the window that ends a batch, and a higher limit would not help.
        is_at_limit = reason == "limit" and (not window or window["bounded_by"] == "ceiling")
        if is_at_limit or (hint and outside_ms > queue_ms):
            text = hint or "Raise max_ongoing_requests: it is what ends most batches."
            return Advice("limit", text.removeprefix(f"{name}: "))
        if reason in ("timeout", "quiet") and queue_ms > max(outside_ms, 1.5 * times["model"]):
            text = f"Lower batch_wait_timeout_s of {busiest['function']}: its batches rarely fill."
            return Advice("batch_queue", text)
        waits = f"{outside_ms + queue_ms:.0f} ms"
        if load and (needed := load["replicas_needed"]) is not None:
            if needed <= report["replicas"] and not report["requests"]["dropped_rate"]:
                return Advice(
                    "model",
                    f"None: the replicas are at {load['utilization']:.0%} of their capacity. "
                    f"Requests have waited {waits} in bursts, or before the load fell. If that is "
                    "too long, add a replica.",
                )
            if load["autoscaled_on_it"]:
                return Advice(
                    "model",
                    f"This load needs {needed} replicas. If they do not come after "
                    "upscale_delay_s, raise max_replicas or add resources.",
                )
        text = f"Add replicas: the model is busy, and requests wait {waits} for it."
        return Advice("model", text + _needs(report) + _unseen(report))

    def _request(self, name: str, key: str) -> float:
        return float((self._reports[name]["requests"] or {}).get(key, 0))

    def _callees(self, name: str) -> list[str]:
        return [each for each in self._deployments[name].callees() if each in self._reports]

    def _slowest_callee(self, name: str) -> str | None:
        def time_ms(callee: str) -> float:
            """A callee that few requests reach counts for that little."""
            visits = self._request(callee, "per_s") / (self._request(name, "per_s") or math.inf)
            return min(1, visits) * self._request(callee, "mean_ms")

        return max(filter(time_ms, self._callees(name)), key=time_ms, default=None)

    def _is_congested(self, name: str, passed: set[str]) -> bool:
        report = self._reports[name]
        if _queues(report) or _largest_work(report) != "downstream":
            return _queues(report)
        callee = self._slowest_callee(name)
        return bool(callee and callee not in passed and self._is_congested(callee, {name, *passed}))

    def _limit_needed(self, name: str) -> int:
        """By Little's law, the requests that are now in the deployment or wait for it."""
        deployment, report = self._deployments[name], self._reports[name]
        present = self._request(name, "per_s") * self._request(name, "mean_ms") / 1000
        least = deployment.limit * (1 if report["window"] else 2)
        return max(least, min(math.ceil(present / report["replicas"]), limits.MOST_SIZED))


def own_failures(seen: Report) -> float:
    """The share of requests that fail in the deployment's own code."""
    return float(seen["error_rate"] - seen["dropped_rate"] - seen["abandoned_rate"])


def _is_silent(report: Report) -> bool:
    unsent = report["waiting"]
    is_wanted = unsent["requests"] or unsent["failed"] or report["ongoing_requests"]
    return not report["time_ms"] and bool(is_wanted or not report["replicas"])


def _unserved(report: Report) -> str:
    unsent = report["waiting"]
    if not (unsent["requests"] or unsent["failed"]):
        return ""
    return "{requests} request(s) wait for a replica, and {failed} have failed waiting. ".format(
        **unsent
    )


def _waiting_ms(times: dict[str, float]) -> float:
    return times["router"] + times["replica"]


def _largest_work(report: Report) -> str:
    times = report["time_ms"]
    work = {name: times[name] for name in ("code", "downstream")}
    if report["batches"]:
        work["model"] = times["model"] + times["batch_queue"]
    return max(work, key=work.__getitem__)


def _queues(report: Report) -> bool:
    """Whether more comes than it takes in. Requests that are refused or unseen show no wait."""
    times, seen, load = report["time_ms"], report["requests"], report["load"]
    waiting_ms = _waiting_ms(times)
    if (report["waiting"]["longest_ms"] or 0) > max(_NOTICEABLE_MS, seen["p99_ms"]):
        return True
    if waiting_ms > max(_NOTICEABLE_MS, (seen["mean_ms"] - waiting_ms) / 2):
        return True
    is_full = load and load["utilization"] > (_FULL if seen["unseen_share"] > 0.5 else 1)
    return bool(is_full or seen["dropped_rate"] >= _NOTICEABLE_ERRORS)


def _needs(report: Report) -> str:
    needed = report["load"] and report["load"]["replicas_needed"]
    return f" This load needs {needed}." if needed and needed > report["replicas"] else ""


def _unseen(report: Report) -> str:
    if report["requests"]["unseen_share"] <= 0.5:
        return ""
    return (
        " Its callers may wait far longer: they use no router of the plugin's, so that is unseen."
    )


def _little_waiting(work: str, report: Report) -> Advice:
    return Advice(
        work,
        f"None: requests spend little time waiting, and {report['time_ms'][work]:.0f} ms "
        f"{PARTS[work]}. If clients measure more, look at the network and the proxy. {_FOR_MORE}",
    )


def _for_blocking(report: Report) -> Advice | None:
    for batch in report["batches"]:
        if batch["blocked_ms"]:
            return Advice("event_loop", blocking_advice(batch["function"], batch["blocked_ms"]))
    if not (blocks_ms := report["blocks_loop_ms"]) or report["requests"]["age_s"] >= _IDLE_S:
        return None
    if blocks_ms <= _SERVES_OWN_MS:
        text = f"Add replicas: its event loop is always busy, at {blocks_ms:g} ms for a request."
        return Advice("event_loop", text)
    return Advice(
        "event_loop",
        f"Its code blocks the event loop for {blocks_ms:.0f} ms of each request, and all others "
        "wait meanwhile. Await that work, or move it to a thread with asyncio.to_thread.",
    )


def _for_tuning(batch: Report) -> Advice | None:
    """Where the settings are being obeyed, and the figures show that they cost something."""
    remedy = 'Let the plugin choose: serve_ext.options(batching={"adaptive": True}).'
    if size := batch["quicker_size"]:
        gain = f"{batch['function']} has served more items a second in batches of {size:g}."
        return Advice("model", f"{gain} {remedy}")
    times_out = batch["reasons"].get("timeout", 0) > sum(batch["reasons"].values()) / 2
    waits_in_vain = batch["keeps_its_wait"] and times_out and batch["mean_size"] < _ALONE
    if waits_in_vain and batch["queue_ms"] > max(_NOTICEABLE_MS, (batch["model_ms"] or 0) / 4):
        waits = f"waits {batch['queue_ms']:.0f} ms for calls that do not come"
        return Advice("batch_queue", f"{batch['function']} {waits}. {remedy}")
    return None
