"""Priorities in Ray's real router, on a virtual clock."""

import asyncio
import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.exceptions import RayTaskError, TaskCancelledError

from serve_ext._admission.adapter import router_queue
from serve_ext._admission.adapter.router_queue import _how_it_ended
from serve_ext._admission.policy.terms import HIGH, LOW, NORMAL, Terms
from testkit.simulation import Replica, Router, now
from tests.unit.helpers import virtual


@virtual
async def test_slots_are_kept_for_urgent_requests_only_while_those_keep_coming():
    replica = Replica(32)
    router = Router([replica]).with_admission()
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
        (SimpleNamespace(), (True, False)),
        (ValueError(), (False, False)),
        (TaskCancelledError(), (False, True)),
        (RayTaskError("method", "", TaskCancelledError()), (False, True)),
    ],
)
def test_a_cancellation_is_seen_however_ray_wraps_it(outcome, verdict):
    assert _how_it_ended(outcome) == verdict


@virtual
async def test_requests_without_terms_get_no_tickets(monkeypatch):
    monkeypatch.setattr(router_queue, "Ticket", made := Mock())
    replica = Replica(2)
    router = Router([replica]).with_admission()
    await asyncio.gather(*(router.request(0.1, name) for name in range(50)))
    assert (sorted(replica.started), made.call_count) == (list(range(50)), 0)


@virtual
async def test_requests_that_were_only_listed_keep_their_places_when_one_with_terms_comes():
    replica = Replica(1)
    router = Router([replica]).with_admission()
    requests = []
    for name, priority in enumerate([NORMAL, NORMAL, NORMAL, LOW, NORMAL, HIGH, NORMAL]):
        terms = Terms(math.inf, priority)
        requests.append(asyncio.ensure_future(router.request(1, name, terms=terms)))
        await asyncio.sleep(0.01)
    await asyncio.gather(*requests)
    assert replica.started == [0, 5, 1, 2, 4, 6, 3]
