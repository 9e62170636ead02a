"""The doctor, on apps whose bottleneck is known, while they are under load."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import pytest
from ray import serve

import serve_ext
from serve_ext._doctor import table
from serve_ext._doctor.diagnosis import diagnose
from serve_ext._ray.commands import gather
from testkit import apps, load
from testkit.apps import QUICK_EXIT

pytestmark = pytest.mark.slow


def searching(database_s=0.0, blocks_s=0.0, fails=False, **options):
    @serve.deployment(**QUICK_EXIT, **options)
    class Model:
        @serve.batch(max_batch_size=32)
        async def predict(self, items):
            await asyncio.sleep(0.08)
            return [1 // (not fails)] * len(items)

        async def __call__(self, request):
            await asyncio.sleep(database_s)
            time.sleep(blocks_s)
            return await self.predict(await apps.payload(request))

    return Model.bind()


def examined(cluster, app, clients, by_handle=False, seconds=4, body=int):
    """The report on each deployment, and the bottleneck.

    Only what holds at any speed is asserted of the times. `test_traffic.py` has their exact values.
    """
    handle, waits = serve.run(app, route_prefix=None if by_handle else "/"), []

    async def run():
        async with load.http(cluster.url, body) as post:
            send, end = (
                load.by_handle(handle, body) if by_handle else post,
                time.monotonic() + seconds,
            )

            async def client():
                while (start := time.monotonic()) < end:
                    with suppress(aiohttp.ClientResponseError):
                        await send(0)
                    waits.append((time.monotonic() - start) * 1000)

            # The first request is alone, and waits for the proxy to learn of the app.
            start = time.monotonic()
            with suppress(aiohttp.ClientResponseError):
                await send(0)
            waits.append((time.monotonic() - start) * 1000)
            await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(run())
    report = diagnose(gather.look(30))
    print(table.render(report))
    reports = {each["name"]: each for each in report["deployments"]}
    first = reports[handle.deployment_name]
    assert 0 < sum(first["time_ms"].values()) <= max(waits)
    return reports, report["applications"][0]["bottleneck"]


def test_every_request_fails(cluster):
    reports, found = examined(
        cluster, apps.behind_ingress(searching(0.3, fails=True)), 2, seconds=2
    )
    assert (found["deployment"], found["cause"]) == ("Model", "errors")
    assert "ZeroDivisionError" in found["advice"]
    assert [each["requests"]["error_rate"] for each in reports.values()] == [1, 1]
    assert reports["Model"]["load"]["replicas_needed"] is None


def test_a_database_call_comes_before_the_batch(cluster):
    reports, found = examined(cluster, apps.behind_ingress(searching(database_s=0.8)), 16)
    assert (found["deployment"], found["cause"]) == ("Model", "limit")
    assert '{"auto_limit": True}' in found["advice"]
    assert reports["Model"]["time_ms"]["code"] >= 799
    assert "asyncio.sleep" in reports["Model"]["limit_kept"]


def test_callers_wait_in_a_driver_for_an_app_with_no_route(fresh_cluster):
    app = apps.batched(lambda items: 0.2, size=2)
    reports, found = examined(fresh_cluster, app, 30, by_handle=True, seconds=2)
    times = reports["Model"]["time_ms"]
    assert max(times, key=times.get) == "router"
    assert (found["cause"], reports["Model"]["plugin"]["inactive"]) == ("model", [])
    assert found["advice"].startswith("Add replicas")
    assert "Install" not in found["advice"]


def test_a_handler_blocks_its_loop(cluster):
    reports, found = examined(cluster, searching(blocks_s=0.2), 8)
    assert (found["deployment"], found["cause"]) == ("Model", "event_loop")
    assert reports["Model"]["blocks_loop_ms"] >= 150


def test_lists_fill_batches_under_a_low_limit(cluster):
    @serve.deployment(max_ongoing_requests=2, **QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=32)
        async def predict(self, items):
            await asyncio.sleep(0.3)
            return items

        async def __call__(self, request):
            return await serve_ext.map(self.predict, await request.json())

    reports, found = examined(cluster, Model.bind(), 1, seconds=2, body=lambda _: [0] * 28)
    assert (reports["Model"]["batches"][0]["mean_size"], found["cause"]) == (28, "model")
    assert found["advice"].startswith("None")
    assert not cluster.said("is below")


def test_an_ingress_holds_back_a_model_that_has_room(cluster):
    app = apps.behind_ingress(
        apps.worker(0.3, 0.3, max_ongoing_requests=99), max_ongoing_requests=2
    )
    _, found = examined(cluster, app, 12, by_handle=True, seconds=2)
    assert (found["deployment"], found["cause"]) == ("Ingress", "limit")
