"""Draws an app's shape, and waves of requests for it, from a seed."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

from testkit.differential.habits import HABITS
from testkit.differential.values import ERRORS, RESULTS, VALUES

THREADING = {
    "usual": {},
    "own loop": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "1"},
    "shared loop": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"},
    "thread pool": {"RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1"},
    "router on the handler's loop": {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"},
}


class Shape(NamedTuple):
    """Two deployments: a front, and a model that it calls. Both have every kind of handler."""

    threading: str
    limit: int | None
    bundle: bool | str
    is_fastapi: bool
    # With the import, the batch handler is a plain `def`. On stock it is the same body, async.
    is_plain_def: bool
    attempts: int


@dataclass(frozen=True)
class Case:
    """One request, and what its handler is to do."""

    protocol: str = "handle"
    # Where the work is done, and how the request gets there.
    way: str = "model"
    handler: str = "async"
    argument: str = "none"
    result: str = "text"
    error: str | None = None
    habit: str | None = None
    chunks: int = 0
    # A call that the handler makes, and whether it waits for that or keeps its reference.
    child: str | None = None
    keeps_child: bool = True
    cleans_up: bool = False
    # The request waits at a gate, and then this happens.
    fate: str | None = None
    checks_for_disconnect: bool = False
    # For a crowd: the bytes in a row of a reused buffer, and this caller's number.
    row_bytes: int = 0
    number: int = 0
    # What is right even if stock gets it wrong.
    due: Any = None
    journal: str = ""

    def __str__(self) -> str:
        usual = vars(Case())
        return ", ".join(f"{key}={got!r}" for key, got in vars(self).items() if got != usual[key])


def draw(seed: int, waves: int) -> tuple[Shape, list[list[Case]]]:
    chance = random.Random(seed)
    shape = Shape(
        # In turn, so that a few seeds meet them all.
        threading=[*THREADING][seed % len(THREADING)],
        limit=chance.choice([None, 32]),
        bundle=chance.choice(["auto", "auto", "auto", True, True, True, True, False]),
        is_fastapi=chance.random() < 0.5,
        is_plain_def=chance.random() < 0.3,
        attempts=2 if seed % 3 == 2 else 1,
    )
    # A waiting request may take two of a replica's places, and stock has five.
    waiting = 8 if shape.limit else 2
    drawn = [
        [*(_waiting(chance) for _ in range(waiting)), *(_quick(chance) for _ in range(20))]
        for _ in range(waves)
    ]
    if shape.attempts > 1:
        # Such a response has no reference until its last attempt has ended.
        drawn = [
            [c for c in wave if c.fate != "reference is cancelled" or c.chunks] for wave in drawn
        ]
    drawn.append(_reusing_rows(chance))
    if shape.threading == "shared loop" and shape.limit:
        drawn.append([Case(handler="in turn", number=n, due=["bool", "True"]) for n in range(6)])
    return shape, drawn


def to_be_retried(seed: int) -> list[Case]:
    """Requests that wait at a gate while their replicas die. Stock has five places."""
    chance = random.Random(seed)
    # HAProxy's requests meet no router, and so cannot be retried.
    protocols = ["handle"] * 3 if RAY_SERVE_ENABLE_HA_PROXY else ["handle", "http", "grpc"]
    return [
        Case(
            protocol,
            chance.choice(["front", "relayed"]),
            argument=chance.choice(["bytes", "pieces"] if protocol == "http" else ["bytes"]),
            result=chance.choice([*RESULTS]),
            fate="goes on",
        )
        for protocol in protocols
    ]


def _routed(chance: random.Random) -> Case:
    protocol = chance.choice(["handle", "handle", "http", "http", "grpc"])
    ways = ["front", "relayed", "relayed", "chained"]
    if protocol == "handle":
        ways += ["model", "model", "blocking caller", "reference", "dispatch", "broadcast"]
    case = Case(protocol, chance.choice(ways), chance.choice(["async", "batched"]))
    if case.way not in ("chained", "dispatch", "broadcast") and chance.random() < 0.3:
        return replace(case, chunks=chance.randint(1, 3))
    return case


def _quick(chance: random.Random) -> Case:
    case, part = _routed(chance), chance.choice(["argument", "result", "error", "habit"])
    if part == "habit":
        return replace(case, habit=chance.choice([*HABITS]), chunks=0)
    if case.protocol == "http":
        # Behind HAProxy that check swallows the body on stock, and the request hangs.
        checks = chance.random() < 0.2 and not RAY_SERVE_ENABLE_HA_PROXY
        case = replace(case, checks_for_disconnect=checks)
    if case.way == "model" and chance.random() < 0.3:
        case = replace(case, handler="sync")
    if part == "argument":
        bodies = ["bytes", "large bytes", "pieces"]
        return replace(
            case, argument=chance.choice([*VALUES] if case.protocol == "handle" else bodies)
        )
    parts = RESULTS if part == "result" else ERRORS
    is_private = case.way == "chained" and chance.random() < 0.4
    name = "private" if is_private else chance.choice([*parts])
    # On these two ways, that error ends a stock replica.
    is_fatal = name == "holds a pointer" and case.way in ("dispatch", "broadcast")
    return replace(case, way="model" if is_fatal else case.way, **{part: name})


def _waiting(chance: random.Random) -> Case:
    case = _routed(chance)
    fates = ["caller leaves"] * 3 + ["goes on", "cancels itself"]
    if case.protocol == "http":
        fates.append("times out")
    if case.chunks:
        fates += ["caller leaves a fast stream"] * 3
    if case.chunks and case.protocol == "handle":
        fates.append("caller drops the stream")
    if case.way == "reference":
        other = "goes on" if case.chunks else "large result's reference is cancelled"
        fates = ["reference is cancelled", other]
    children = [None, "actor", "actor", "task"] + ["handle"] * 4 * (case.way == "front")
    return replace(
        case,
        way="model" if case.way in ("broadcast", "blocking caller") else case.way,
        fate=chance.choice(fates),
        child=chance.choice(children),
        keeps_child=chance.random() < 0.6,
        cleans_up=chance.random() < 0.4,
    )


def _reusing_rows(chance: random.Random) -> list[Case]:
    case = Case(
        handler="reuses rows",
        row_bytes=chance.choice([16, 100_000, 600_000]),
        way=chance.choice(["model", "model", "relayed"]),
    )
    return [replace(case, number=n, due=["int", str(n)]) for n in range(64)]
