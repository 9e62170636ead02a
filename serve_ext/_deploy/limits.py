"""How large `max_ongoing_requests` must be for batches to fill, and what to say about it."""

import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from serve_ext._core.settings import DEFAULTS, BatchingSettings
from serve_ext._deploy.obstacle import Obstacle

# A replica's actor runs 1,000 calls at once, or its limit if that is more. Probes and health checks
# are such calls too, and would wait behind a full replica. So no limit is sized past this.
MOST_SIZED = 900
# A batch_size_fn hides how many requests make a batch. Its budget bounds each, whatever we guess.
_GUESSED_REQUESTS = 32
_LARGEST = 2**31
CONSENT = '@serve_ext.options(batching={"auto_limit": True})'


@dataclass(frozen=True)
class BatchShape:
    """The settings of a batched function that decide how many requests it needs."""

    name: str
    size: int
    concurrent: int = 1
    # False with a batch_size_fn: the size is then in tokens or the like.
    counts_requests: bool = True

    @property
    def requests(self) -> int:
        """How many requests it takes to fill one batch."""
        return self.size if self.counts_requests else min(self.size, _GUESSED_REQUESTS)

    def __str__(self) -> str:
        return f"{self.name} (max_batch_size={self.size}, max_concurrent_batches={self.concurrent})"


@dataclass(frozen=True)
class Demand:
    """What batches ask of one replica's limit."""

    fill: int = 0  # Below this, some batch can never be full.
    room: int = 0  # With this, the next batch forms while the last one runs.
    cause: str = ""


@dataclass(frozen=True)
class Node:
    """One deployment of an app."""

    name: str
    limit: int
    limit_set_by_user: bool = False
    batches: tuple[BatchShape, ...] = ()
    calls: tuple[str, ...] = ()
    max_replicas: int = 1
    max_queued_requests: int = -1
    # What the reading of its source found, and what each callee that it waits for would be if that
    # one did not batch.
    obstacle: Obstacle | None = None
    waits_for: Mapping[str, Obstacle] = field(default_factory=dict)
    on_default_target: bool = False
    options: BatchingSettings = DEFAULTS.batching
    # One of its requests brings many calls, so a low limit can still fill a batch.
    maps_lists: bool = False

    def shapes(self) -> list[BatchShape]:
        """The deployment's batched functions, with the sizes that its options set."""
        sizes = {name: each.max_batch_size for name, each in self.options.functions.items()}
        return [replace(each, size=sizes.get(each.name) or each.size) for each in self.batches]


@dataclass(frozen=True)
class Remark:
    """Something to tell the user about one deployment's limit."""

    kind: Literal["sized", "hint", "conflict", "kept", "capped", "autoscaling"]
    message: str
    # For "kept": why the limit stays.
    obstacle: Obstacle | None = None
    # Whether `on_conflict: error` makes it fail the deploy.
    is_a_conflict: bool = False


@dataclass(frozen=True)
class Verdict:
    """The limit that a deployment gets, and what to say about it."""

    limit: int
    demand: Demand
    remarks: tuple[Remark, ...]
    # The callees whose windows its own window follows.
    follows: tuple[str, ...] = ()


def ceiling_of(max_batch_size: float, counts_requests: bool) -> int:
    """Ray adds calls while a batch is below this value, but keeps a `batch_size_fn` within it."""
    if not max_batch_size >= 1:
        return 1
    return (math.ceil if counts_requests else math.floor)(min(max_batch_size, _LARGEST))


def demand_of(batches: Iterable[BatchShape], may_guess: bool = False) -> Demand:
    """A guess is good enough to size a limit, but not to find fault with one."""
    counted = [shape for shape in batches if shape.counts_requests or may_guess]
    return Demand(
        fill=max((s.size * s.concurrent for s in counted if s.counts_requests), default=0),
        room=sum(shape.requests * (shape.concurrent + 1) for shape in counted),
        cause=" and ".join(map(str, counted)),
    )


def conflict(name: str, limit: int, demand: Demand) -> str | None:
    if limit >= demand.fill:
        return None
    return (
        f"{name}: max_ongoing_requests={limit} is below the {demand.fill} requests that it takes "
        f"to fill {demand.cause}. Set max_ongoing_requests={demand.room}, or lower max_batch_size."
    )


def plan(nodes: Sequence[Node], may_resize: bool = True) -> dict[str, Verdict]:
    """A verdict for each deployment, callees first."""
    by_name = {node.name: node for node in nodes}
    calls = {node.name: [name for name in node.calls if name in by_name] for node in nodes}
    # Handles that are looked up by name can make a circle. The given order then stands.
    with suppress(graphlib.CycleError):
        nodes = [by_name[name] for name in graphlib.TopologicalSorter(calls).static_order()]
    verdicts: dict[str, Verdict] = {}
    for node in nodes:
        callees = [(by_name[name], verdicts[name]) for name in node.calls if name in verdicts]
        batching = tuple(callee.name for callee, its in callees if its.demand.room)
        others = (why for name, why in node.waits_for.items() if name not in batching)
        judged = replace(node, obstacle=node.obstacle or next(others, None))
        verdict = _judge(judged, _passed_up(node, callees), _most(callees), may_resize)
        verdicts[node.name] = replace(verdict, follows=batching)
    return verdicts


def _passed_up(caller: Node, callees: Sequence[tuple[Node, Verdict]]) -> Demand:
    """A caller holds a slot for each request that waits in a batch downstream."""
    fill, room, causes = 0, 0, []
    for node, verdict in callees:
        if verdict.demand.room:
            fill = max(fill, min(verdict.limit, verdict.demand.fill))
            room += min(verdict.limit, verdict.demand.room) * node.max_replicas
            causes.append(node.name)
    return Demand(
        fill=-(-fill // caller.max_replicas),
        room=max(fill, min(room, MOST_SIZED)),
        cause=f"the batches of {' and '.join(causes)} downstream",
    )


def _most(callees: Sequence[tuple[Node, Verdict]]) -> tuple[int, str]:
    """The highest limit that may be sized, and the reason for that."""
    # Each router counts its own queue, and all of a caller's requests may be in that at once.
    queues = (
        (node.max_queued_requests, f"{node.name} would refuse more, by its max_queued_requests")
        for node, _ in callees
        if node.max_queued_requests != -1
    )
    return min([(MOST_SIZED, "probes and health checks would wait behind a full replica"), *queues])


def _judge(node: Node, downstream: Demand, most: tuple[int, str], may_resize: bool) -> Verdict:
    auto_limit, (highest, why_no_higher) = node.options.auto_limit, most
    is_ours = may_resize and auto_limit is not False and not node.limit_set_by_user
    obstacle = node.obstacle if is_ours and auto_limit == "auto" else None
    own = demand_of(shapes := node.shapes(), may_guess=is_ours)
    larger = max(own, downstream, key=lambda demand: demand.room)
    neediest = max(own, downstream, key=lambda demand: demand.fill)
    demand = Demand(neediest.fill, larger.room, neediest.cause)
    limit, sized, remarks = node.limit, min(larger.room, highest), []

    if is_ours and not obstacle and sized > limit:
        limit = sized
        message = (
            f"{node.name}: max_ongoing_requests raised from {node.limit} to {limit}, "
            f"so that {larger.cause} can fill while the last batch runs."
        )
        remarks.append(Remark("sized", message))

    if obstacle and sized > limit:
        remarks += _kept(node, obstacle, neediest is own, demand.fill, sized)
        demand = replace(demand, fill=0) if node.maps_lists else demand
    elif is_ours and not obstacle and limit < larger.room:
        message = (
            f"{node.name}: max_ongoing_requests={limit} caps {larger.cause}. It is sized no "
            f"higher, as {why_no_higher}. Lower max_batch_size, or set "
            f"max_ongoing_requests={larger.room} yourself."
        )
        remarks.append(Remark("capped" if limit < demand.fill else "hint", message))
    elif node.maps_lists:
        demand = replace(demand, fill=0)
    elif clash := conflict(node.name, limit, demand):
        remarks.append(Remark("conflict", clash, is_a_conflict=True))
    elif limit < own.room:
        message = (
            f"{node.name}: max_ongoing_requests={limit} fills {own.cause}, but the next batch "
            f"cannot fill meanwhile. {own.room} would keep the model busy."
        )
        remarks.append(Remark("hint", message))

    if node.on_default_target and any(shape.size > 2 for shape in shapes):
        fill = 0 if node.maps_lists else own.fill
        remarks.append(Remark("autoscaling", default_target(node.name, fill)))
    return Verdict(limit, demand, tuple(remarks))


def _kept(node: Node, obstacle: Obstacle, is_own: bool, fill: int, sized: int) -> list[Remark]:
    """What could not be shown, what that costs, and the line that gives consent, if it costs."""
    is_short = node.limit < fill and not node.maps_lists
    if is_short:
        whose = "its batches" if is_own else "the batches downstream"
        cost = f"{whose} stop at {node.limit} of {fill}"
    elif any(shape.size > node.limit for shape in node.shapes()):
        cost = f"no more than {node.limit} requests share a batch"
    else:
        return []
    line = f"max_ongoing_requests={sized}" if obstacle.needs_threads else CONSENT
    message = (
        f"{node.name}: {obstacle}, so {cost}. If {sized} requests may do that at once, set {line}."
    )
    return [Remark("kept", message, obstacle, is_a_conflict=is_short)]


def default_target(name: str, fill: int) -> str:
    value = fill or "the number of requests in a full batch"
    return (
        f"{name} batches, but autoscales on the default target_ongoing_requests of 2, so it adds "
        f"replicas before batches fill. Set target_ongoing_requests to about {value}, or scale on "
        'measured capacity with serve_ext.options(autoscaling={"target_utilization": 0.7}).'
    )
