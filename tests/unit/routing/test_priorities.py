"""Priorities in Ray's real router, on a virtual clock."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from ray.exceptions import RayTaskError, TaskCancelledError

from serve_ext._core.request import HIGH, LOW, NORMAL, Terms
from serve_ext._ray.features import ROUTER_QUEUE
from serve_ext._ray.outcomes.kinds import is_cancellation
from testkit.simulation import Replica, Router, now
from tests.unit.helpers import virtual


@virtual
async def test_slots_are_kept_for_urgent_requests_only_while_those_keep_coming():
    replica = Replica(32)
    router = Router([replica])
    low = [router.request(1, terms=Terms(math.inf, LOW)) for _ in range(1000)]
    bulk = asyncio.gather(*low)

    async def urgent_wait_s():
        start = now()
        await router.request(0, terms=Terms(math.inf, HIGH))
        return now() - start

    await asyncio.sleep(2.5)
    assert (replica.ongoing, await urgent_wait_s() > 0.3) == (32, True)
    await asyncio.sleep(2.5)
    assert (replica.ongoing, await urgent_wait_s() < 0.05) == (30, True)
    await asyncio.sleep(12)
    assert replica.ongoing == 32
    await bulk


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (SimpleNamespace(), False),
        (ValueError(), False),
        (TaskCancelledError(), True),
        (asyncio.CancelledError(), True),
        (SimpleNamespace(initial_metadata=None, cancelled=lambda: True), True),
        (RayTaskError("method", "", TaskCancelledError()), True),
    ],
)
def test_a_cancellation_is_seen_however_ray_wraps_it(outcome, verdict):
    assert is_cancellation(outcome) == verdict


@pytest.mark.parametrize("features", [(ROUTER_QUEUE, "admission"), ("admission",)])
@virtual
async def test_requests_go_by_priority_and_then_by_age(features):
    replica = Replica(1)
    router = Router([replica], features=frozenset(features))
    requests = []
    for name, priority in enumerate([NORMAL, NORMAL, NORMAL, LOW, NORMAL, HIGH, NORMAL]):
        terms = Terms(math.inf, priority)
        requests.append(asyncio.ensure_future(router.request(1, name, terms=terms)))
        await asyncio.sleep(0.01)
    await asyncio.gather(*requests)
    # Where Ray does the routing, it has taken up two requests by the time the urgent one comes.
    assert replica.started == ([0, 5, 1, 2] if ROUTER_QUEUE in features else [0, 1, 2, 5]) + [
        4,
        6,
        3,
    ]
