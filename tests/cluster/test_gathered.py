"""Items that travel in lists, from a driver and from a replica."""

import asyncio
import functools
import os
import signal
import threading
import time

import numpy as np
import pytest
import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError

import serve_ext
from testkit import actors, apps
from testkit.cluster import plugin_active, wait_until
from tests.cluster.helpers import post

QUICK = {**apps.QUICK_EXIT, "ray_actor_options": {"num_cpus": 0}}


def model(**options):
    """`gated` holds its batch while the variable GATE is "shut", and notes all that it is given."""

    def logged(function):
        @functools.wraps(function)
        async def wrapper(self, item):
            return "logged", await function(self, item)

        return wrapper

    @serve.deployment(**QUICK, **options)
    class Model:
        def __init__(self):
            self.batches = []

        @serve_ext.batch(max_batch_size=32, isolate_errors=True)
        async def __call__(self, items):
            if any(type(item) is str and item == "bad" for item in items):
                raise ValueError("a bad item")
            return [threading.Lock() if type(i) is str and i == "lock" else i for i in items]

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=0)
        async def gated(self, items):
            self.batches.append(items)
            while os.environ.get("GATE") == "shut" and "free" not in items:
                await asyncio.sleep(0.01)
            return [(item, os.getpid()) for item in items]

        @serve_ext.batch(max_batch_size=8, key_fn=lambda item, times=1: times)
        def repeated(self, items, times=None):
            return [(item * (times or [1])[0], set(times or [1])) for item in items]

        @serve.batch(max_batch_size=8)
        async def terms(self, items):
            contexts = serve.context._get_serve_batch_request_context()
            return [(c.multiplexed_model_id, c.session_id, serve_ext.time_left()) for c in contexts]

        @logged
        @serve.batch
        async def decorated(self, items):
            return items

        async def alone(self, item):
            return item

    return Model


def lists(app="default", name="Model"):
    """How many lists the replicas have had, and how many items were in them."""
    rows = [r for a in actors.replicas(name, app) for r in actors.stats(a, "serve_ext_list_size")]
    return sum(row["count"] for row in rows), int(sum(row["total"] for row in rows))


def gate(state, app="default"):
    for replica in actors.replicas("Model", app):
        actors.inside(replica, lambda: os.environ.update(GATE=state))


def seen(app="default"):
    def batches():
        return serve.get_replica_context().servable_object.batches

    return [each for r in actors.replicas("Model", app) for each in actors.inside(r, batches)]


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


async def outcomes(calls):
    return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)


@pytest.mark.smoke
@pytest.mark.core
def test_each_item_of_a_list_keeps_its_own_outcome(cluster, said):
    handle = serve.run(model(max_ongoing_requests=200).bind())
    call = serve_ext.gathered(handle)

    class Unopenable:
        def __reduce__(self):
            return int, ("no number",)

    async def run():
        assert await outcomes(map(call, range(150))) == list(range(150))
        count, items = lists()
        assert count <= 3 and items >= 148

        odd = [(1, "é"), {"a": [None]}, b"x", np.arange(3), 2**70, [ray.put(7)]]
        faulty = ["bad", "lock", threading.Lock(), Unopenable()]
        *same, array, large, nested, bad, lock, unsent, unopened = await outcomes(
            map(call, odd + faulty)
        )
        assert [*same, array.tolist(), large, await nested[0]] == [*odd[:3], [0, 1, 2], 2**70, 7]
        assert isinstance(bad, ValueError) and "a bad item" in str(bad)
        assert isinstance(lock, TypeError) and isinstance(unsent, TypeError)
        assert isinstance(unopened, Exception) and "no number" in str(unopened)

        large = [bytes([number]) * 900_000 for number in range(8)]
        assert await outcomes(map(call, large)) == large
        assert await outcomes([call(handle.remote(1)), call(2), call(3)]) == [1, 2, 3]

        repeated = serve_ext.gathered(handle.repeated)
        *keyed, wrong = await outcomes(
            [repeated("a", 2), repeated("b", times=3), repeated("c"), repeated("d", no=1)]
        )
        assert keyed == [("aa", {2}), ("bbb", {3}), ("c", {1})] and isinstance(wrong, TypeError)

        terms = serve_ext.gathered(handle.options(session_id="s").terms)
        calls = [terms.options(multiplexed_model_id=f"m{k % 2}")(k) for k in range(8)]
        assert await outcomes(calls) == [(f"m{k % 2}", "s", None) for k in range(8)]
        with serve_ext.request(timeout_s=50):
            assert all(0 < left < 50 for *_, left in await outcomes(map(terms, range(4))))

        before = lists()
        for name, first in ("alone", 0), ("decorated", ("logged", 0)):
            for _ in range(2):
                call_it = serve_ext.gathered(getattr(handle, name))
                assert (await outcomes(map(call_it, range(5))))[0] == first
        assert lists() == before
        assert [line.split()[3] for line in said if "ordinary calls" in line] == [
            "Model.alone",
            "Model.decorated",
        ]

    asyncio.run(run())
    # Another event loop, in another thread.
    others = []
    thread = threading.Thread(target=lambda: others.extend(asyncio.run(outcomes_of(call, 20))))
    thread.start()
    assert asyncio.run(outcomes_of(call, 20)) == list(range(20))
    thread.join()
    assert others == list(range(20))


async def outcomes_of(call, count):
    return await outcomes(map(call, range(count)))


@pytest.mark.smoke
def test_items_count_as_requests_and_can_leave_their_list(cluster):
    handle = serve.run(model(max_ongoing_requests=12, max_queued_requests=5).bind())
    call, (replica,) = serve_ext.gathered(handle.gated), actors.replicas("Model")

    def ongoing():
        return ray.get(replica.get_num_ongoing_requests.remote())

    async def hurried():
        with serve_ext.request(timeout_s=1):
            return await call("hurried")

    async def run():
        await outcomes([call("free"), call("free")])
        await until(lambda: not ongoing())
        gate("shut")
        # The first batch is answered while the rest of its list still waits.
        first = [asyncio.create_task(call("free")) for _ in range(4)]
        tasks = [asyncio.create_task(call(number)) for number in range(7)]
        late = asyncio.create_task(hurried())
        assert [item for item, _ in await outcomes(first)] == ["free"] * 4
        tasks[5].cancel()
        assert isinstance((await outcomes([late]))[0], TimeoutError)
        await until(lambda: ongoing() == 6)

        more = [asyncio.create_task(call(number)) for number in range(10, 24)]
        refused = await outcomes(more[-3:])
        assert [type(each) for each in refused] == [BackPressureError] * 3
        await until(lambda: ongoing() == 12)
        # These are what Ray's autoscaler adds up.
        counts = call.handle._router._asyncio_router._metrics_manager
        await until(lambda: counts.num_queued_requests == 5)
        assert sum(counts.num_requests_sent_to_replicas.values()) == 12

        gate("open")
        answers = await outcomes([*tasks[:5], tasks[6], *more[:-3]])
        assert [item for item, _ in answers] == [0, 1, 2, 3, 4, 6, *range(10, 21)]
        assert not {5, "hurried"} & {item for batch in seen() for item in batch}
        await until(lambda: not (ongoing() or any(counts.num_requests_sent_to_replicas.values())))
        assert counts.num_queued_requests == 0

    asyncio.run(run())


@pytest.mark.parametrize("attempts", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_lists_are_spread_and_a_dead_replicas_items_go_elsewhere(cluster, attempts):
    deployment = model(num_replicas=2, max_ongoing_requests=50)
    handle = serve.run(serve_ext.options(retry={"attempts": attempts})(deployment).bind())
    call = serve_ext.gathered(handle.gated)

    async def run():
        pids = set()
        while len(pids) < 2:
            pids = {pid for _, pid in await outcomes(map(call, ["free"] * 20))}
        gate("shut")
        tasks = [asyncio.create_task(call(item)) for item in ["free"] * 4 + list(range(36))]
        # The replica that dies has answered part of its list.
        ((_, victim), *_) = await outcomes(tasks[:4])
        await until(lambda: sum(0 in batch or 16 in batch for batch in seen()) == 2)
        (survivor,) = (
            each
            for each in actors.replicas("Model")
            if actors.inside(each, lambda: os.getpid()) != victim
        )
        os.kill(victim, signal.SIGKILL)
        actors.inside(survivor, lambda: os.environ.update(GATE="open"))
        answers = await outcomes(tasks[4:])
        lost = [each for each in answers if isinstance(each, RayActorError)]
        assert len(lost) == (0 if attempts == 2 else 16)
        assert [item for item, _ in answers[len(lost) :]] == list(range(len(lost), 36))

    asyncio.run(run())


def test_a_plain_ingress_gathers_its_requests_and_maps_in_lists(cluster):
    @serve.deployment(**QUICK)
    class Model:
        @serve_ext.batch(max_batch_size=16, length_fn=len)
        def __call__(self, texts):
            time.sleep(0.005 + 1e-5 * len(texts) * max(map(len, texts)))
            return [(len(text), len(texts), max(map(len, texts))) for text in texts]

    @serve.deployment(**QUICK)
    class Ingress:
        def __init__(self, model):
            self.model, self.embed = model, serve_ext.gathered(model)

        async def __call__(self, request):
            body = await request.json()
            if isinstance(body, str):
                return await self.embed(body)
            return await serve_ext.map(self.model, body)

    serve.run(Ingress.bind(Model.bind()))
    assert limit_of("Ingress") == 32
    assert post(cluster, "abc") == [3, 1, 3]
    texts = ["x" * (200 if number % 8 == 0 else 2) for number in range(1600)]
    answers = post(cluster, texts)
    assert [length for length, *_ in answers] == list(map(len, texts))
    # In order of arrival, every batch of 8 or more would be padded to 200.
    later = [(size, longest) for length, size, longest in answers[800:] if length == 2]
    assert sum(size >= 8 and longest == 2 for size, longest in later) > 0.7 * len(later)
    count, items = lists()
    assert items > 1400 and items > 4 * count
    (ingress,), (replica,) = actors.replicas("Ingress"), actors.replicas("Model")
    (traffic,) = actors.stats(replica, "traffic")
    assert traffic["requests"] == 1601
    assert actors.stats(ingress, "window")


def limit_of(name):
    (replica,) = actors.replicas(name)
    return actors.inside(
        replica, lambda: serve.get_replica_context()._deployment_config.max_ongoing_requests
    )


def test_a_callee_without_the_plugin_gets_ordinary_calls(cluster, said):
    @serve.deployment(**QUICK)
    class Stock:
        @serve.batch
        async def __call__(self, items):
            return items

    with plugin_active(False):
        handle = serve.run(Stock.bind())
    call = serve_ext.gathered(handle)
    for _ in range(2):
        assert asyncio.run(outcomes_of(call, 10)) == list(range(10))
    (line,) = (line for line in said if "ordinary calls" in line)
    assert "does not import serve_ext" in line


@pytest.mark.slow
def test_rays_autoscaler_scales_on_items_and_from_zero(cluster):
    scaling = {
        "min_replicas": 0,
        "max_replicas": 5,
        "target_ongoing_requests": 10,
        "upscale_delay_s": 0,
        "metrics_interval_s": 0.2,
        "look_back_period_s": 1,
    }
    deployment = model(max_ongoing_requests=100, autoscaling_config=scaling)
    environment = {"num_cpus": 0, "runtime_env": {"env_vars": {"GATE": "shut"}}}
    handle = serve.run(deployment.options(ray_actor_options=environment).bind())
    call = serve_ext.gathered(handle.gated)

    async def run():
        tasks = [asyncio.create_task(call(number)) for number in range(30)]
        await until(lambda: len(actors.replicas("Model")) == 3)
        gate("open")
        assert [item for item, _ in await outcomes(tasks)] == list(range(30))
        assert lists()[1] >= 25

    asyncio.run(run())
