"""Our routing's processor time per request, with 10 and with 1,000 simulated replicas."""

import asyncio
import cProfile
import random
from collections.abc import Iterator

from benchmarks.report import Row
from testkit import simulation


async def _cost(replicas: int, clients_per_slot: float) -> float:
    """Only our own functions count: Ray's default router copies its replica set per pick."""
    chance = random.Random(0)
    router = simulation.Router([simulation.Replica(2) for _ in range(replicas)])
    await asyncio.sleep(0.1)
    clients, profile = int(replicas * 2 * clients_per_slot), cProfile.Profile()
    with profile:
        await router.clients(clients, lambda: chance.uniform(0.05, 0.15), 1000 / replicas)
    ours = (
        entry.inlinetime
        for entry in profile.getstats()
        if "serve_ext/_" in getattr(entry.code, "co_filename", "").replace("\\", "/")
    )
    return sum(ours) / router.counts["accepted"] * 1e6


def router_scale(_cluster: object) -> Iterator[Row]:
    for state, clients_per_slot in (("half busy", 0.5), ("saturated", 1.5)):
        costs = [simulation.on_virtual_clock(_cost(n, clients_per_slot)) for n in (10, 1000)]
        case = f"1,000 replicas against 10, {state}"
        yield Row(case, "profiled microseconds a request", *costs, at_most=1.5)
