"""Batching on real replicas."""

import asyncio
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import requests
from ray import serve
from starlette.responses import StreamingResponse

import serve_ext
from testkit import apps
from testkit.actors import replicas
from testkit.apps import QUICK_EXIT, payload
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import post

FOREVER_S = 3600


def together(handle, items, **options):
    responses = [handle.options(**options).remote(item) for item in items]
    return [response.result(timeout_s=60) for response in responses]


@pytest.mark.smoke
@pytest.mark.core
def test_a_batch_fills_behind_a_default_ingress(cluster):
    serve.run(apps.behind_ingress(apps.batched(lambda items: 0.4)))
    with ThreadPoolExecutor(96) as threads:
        wait_until(lambda: 32 in list(threads.map(lambda n: post(cluster, n), range(192))))


def test_a_batch_that_cannot_grow_goes_and_is_counted(cluster):
    app = apps.batched(lambda items: 0, wait_s=FOREVER_S, length_fn=len, max_ongoing_requests=4)
    assert together(serve.run(app), ["a"] * 4) == [4] * 4
    names = (
        "serve_batch_wait_time_ms serve_batch_execution_time_ms serve_batch_queue_length "
        "serve_batch_utilization_percent serve_actual_batch_size serve_batches_processed "
        "serve_ext_batch_size_in_use serve_ext_batch_queue_time_ms serve_ext_batch_padding_percent"
    )
    wanted = [(name, "") for name in names.split()] + [("serve_ext_batches", 'reason="limit"')]

    def exported():
        tags = (
            'function_name="predict"',
            'deployment="Model"',
            'application="default"',
            "replica=",
        )
        lines = [line for line in metrics().splitlines() if all(tag in line for tag in tags)]
        return all(any(name in line and tag in line for line in lines) for name, tag in wanted)

    wait_until(exported)


@pytest.mark.slow
def test_the_replica_learns_a_size_unless_told_not_to(cluster):
    def sizes_seen(adaptive):
        model = apps.batched(lambda items: 0.004 * len(items) ** 2, size=8)._bound_deployment
        handle = serve.run(serve_ext.options(batching={"adaptive": adaptive})(model).bind())
        return lambda: sorted(together(handle, range(160))[-48:-8])

    learned = sizes_seen(True)
    wait_until(lambda: max(learned()[:20]) <= 2)
    assert min(sizes_seen(False)()[20:]) == 8


@pytest.mark.smoke
def test_even_two_requests_get_their_own_rows_of_a_reused_buffer(cluster):
    class SlowToSerialise:
        def __reduce__(self):
            time.sleep(0.2)
            return str, ()

    @serve_ext.options(transport={"bundle": False})
    @serve.deployment(max_ongoing_requests=32, **QUICK_EXIT)
    class Model:
        def __init__(self):
            self.row = [None]

        @serve.batch(max_batch_size=1)
        async def fill(self, numbers):
            await asyncio.sleep(0.05)
            self.row[:] = numbers
            return [self.row]

        async def __call__(self, number):
            return SlowToSerialise(), await self.fill(number)

        async def stream(self, number):
            yield await self(number)

        async def echo(self, number):
            return number

    handle = serve.run(Model.bind())
    streaming = handle.options(method_name="stream", stream=True)
    for _ in range(3):
        # A replica follows each request closely while there are few, and else only a sample.
        together(handle.echo, range(150))
        assert [row for _, row in together(handle, [1, 2])] == [[1], [2]]
        assert [next(each)[1] for each in [streaming.remote(1), streaming.remote(2)]] == [[1], [2]]


def test_a_full_batch_starts_before_the_last_one_is_answered(cluster):
    @serve.deployment(max_ongoing_requests=10, **QUICK_EXIT)
    class Model:
        def __init__(self):
            self.calls = self.runs = 0

        @serve_ext.batch(max_batch_size=2, batch_wait_timeout_s=FOREVER_S, overlap=True)
        async def predict(self, items):
            self.runs += 1
            while self.calls < 4:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            return items

        async def __call__(self, item):
            self.calls += 1
            return await self.predict(item), self.runs

        async def started(self):
            return self.runs

    handle = serve.run(Model.bind())
    responses = [handle.remote(item) for item in "ab"]
    wait_until(lambda: handle.started.remote().result(timeout_s=60))
    responses += [handle.remote(item) for item in "cd"]
    assert [each.result(timeout_s=60) for each in responses] == [(item, 2) for item in "abcd"]


@pytest.mark.slow
def test_the_replica_warns_of_what_the_build_cannot_see(cluster):
    @serve_ext.options(batching={"auto_limit": False})
    @serve.deployment(**QUICK_EXIT)
    class Model:
        def __init__(self):
            async def late(items):
                return items

            self.late = serve.batch(max_batch_size=9)(late)

        @serve.batch(max_batch_size=1000, batch_wait_timeout_s=FOREVER_S, batch_size_fn=sum)
        async def tokens(self, items):
            return items

        async def __call__(self, size):
            self.late.set_max_batch_size(size)
            return await self.tokens(1)

    handle = serve.run(Model.bind())
    assert len(cluster.said("=5 is below the 9", "replica")) == 1
    for _ in range(2):
        together(handle, [12] * 5)
    assert len(cluster.said("=5 is below the 12", "replica")) == 1
    assert len(cluster.said("keeps the batches of tokens short", "replica")) == 1
    assert len(cluster.said("", "replica")) == 3


def test_models_contexts_and_handles_work_inside_a_handler(cluster):
    @serve.deployment(max_ongoing_requests=8, **QUICK_EXIT)
    class Model:
        def __init__(self, other):
            self._other = other

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=FOREVER_S)
        async def __call__(self, items):
            pid, *_ = await self._other.remote(0)
            return [(serve.get_multiplexed_model_id(), sorted(items), pid != os.getpid())] * len(
                items
            )

    handle = serve.run(Model.bind(apps.worker(0, 0)))
    responses = [handle.options(multiplexed_model_id=f"m{n % 2}").remote(n) for n in range(4)]
    expected = [("m0", [0, 2], True), ("m1", [1, 3], True)] * 2
    assert [response.result(timeout_s=60) for response in responses] == expected


@serve.deployment(max_ongoing_requests=50, **QUICK_EXIT)
class Hangs:
    """Each of these inputs stops a stock replica for good."""

    def __init__(self):
        self.events = []
        self.gate = None

    @serve.batch(max_batch_size=10, batch_size_fn=lambda items: sum(map(len, items)))
    async def sized(self, items):
        if items == ["block"]:
            self.gate = asyncio.Event()
            self.events.append("blocked")
            await self.gate.wait()
        if "cancel" in items:
            raise asyncio.CancelledError
        if "again" in items:
            await self.sized("a")
        self.events += items
        return items

    @serve_ext.batch()
    async def stream(self, items):
        try:
            for _ in range(36_000):
                yield items
                await asyncio.sleep(0.1)
        finally:
            self.events.append("closed")

    @serve_ext.batch(isolate_errors=True, max_batch_size=28, batch_wait_timeout_s=FOREVER_S)
    async def encode(self, texts):
        return [len(text.encode()) for text in texts]

    async def __call__(self, request):
        method, item = await payload(request)
        if method == "stream":
            return StreamingResponse(self.stream(item))
        if method == "events":
            return self.events
        if item == "gone":
            self.events.append("got gone")
        try:
            if method == "release":
                self.gate.set()
            elif method == "resize":
                self.sized.set_max_batch_size(item)
            elif method == "sync":
                return [await asyncio.to_thread(asyncio.run, self.sized(item))]
            else:
                return [await getattr(self, method)(item)]
        except Exception as error:
            return [type(error).__name__]
        except asyncio.CancelledError:
            self.events.append("left")
            raise
        return []


@pytest.mark.smoke
def test_nothing_hangs_over_http(cluster):
    serve.run(Hangs.bind())

    def call(method, item=None, **how):
        return post(cluster, [method, item], **how)

    def happened(event, times=1):
        wait_until(lambda: call("events").count(event) == times)

    with ThreadPoolExecutor(28) as threads:
        assert list(threads.map(call, ["sized"] * 3, ["a", None, "b"])) == [
            ["a"],
            ["TypeError"],
            ["b"],
        ]
        texts = ["\ud83d"] + ["ok"] * 27
        assert (
            list(threads.map(call, ["encode"] * 28, texts)) == [["UnicodeEncodeError"]] + [[2]] * 27
        )

        blocker = threads.submit(call, "sized", "block")
        happened("blocked")
        assert call("sized", "x" * 11) == ["RuntimeError"]
        with socket.create_connection(("127.0.0.1", cluster.port)) as client:
            # In one packet: HAProxy does not pass on a disconnect if the body came after the head.
            body = json.dumps(["sized", "gone"])
            head = f"POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            happened("got gone")
        happened("left")
        call("release")
        assert blocker.result() == ["block"]

    assert [call("resize", size) for size in (0, "16")] == [["ValueError"], ["TypeError"]]
    assert [call("sized", item) for item in ("cancel", "again")] == [["RuntimeError"]] * 2
    assert [call("sync", item) for item in "cd"] == [["c"], ["d"]]
    for times in (1, 2):
        with requests.post(cluster.url, json=["stream", "s"], stream=True, timeout=60) as response:
            assert next(response.iter_content(1)) == b"s"
        happened("closed", times)
    assert call("sized", "e") == ["e"]
    assert "gone" not in call("events")


@pytest.mark.slow
def test_a_lone_client_stops_waiting(cluster):
    handle = serve.run(apps.batched(lambda items: 0), name="lone", route_prefix=None)
    for _ in range(20):
        together(handle, [0])
    tags = ('reason="quiet"', 'application="lone"')
    wait_until(lambda: any(all(tag in line for tag in tags) for line in metrics().splitlines()))


def test_callers_read_their_own_rows_and_model_ids_run_together(cluster):
    @serve.deployment(max_ongoing_requests=32, **QUICK_EXIT)
    class Model:
        def __init__(self):
            self.buffers, self.running, self.most = [[None] for _ in range(4)], 0, 0

        @serve.batch(max_batch_size=4)
        async def predict(self, items):
            self.rows = items
            for buffer, item in zip(self.buffers, items, strict=False):
                buffer[0] = item
            await asyncio.sleep(0.08)
            return [[row, self.buffers[row], 0.5] for row in range(len(items))]

        async def __call__(self, item):
            row, buffer, _ = await asyncio.wait_for(self.predict(item), 60)
            return self.rows[row], buffer[0]

        @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.2)
        async def multiplexed(self, items):
            self.running += 1
            self.most = max(self.most, self.running)
            await asyncio.sleep(0.5)
            self.running -= 1
            return [self.most] * len(items)

    handle = serve.run(Model.bind())
    assert together(handle, range(96)) == [(item, item) for item in range(96)]
    calls = [handle.options(multiplexed_model_id=f"m{n}").multiplexed.remote(n) for n in range(64)]
    assert 8 <= max(call.result(timeout_s=60) for call in calls) <= 16


@pytest.mark.slow
def test_a_replica_that_is_full_at_the_highest_sized_limit_still_answers_probes(cluster):
    model = apps.batched(lambda items: FOREVER_S, size=500)._bound_deployment
    handle = serve.run(serve_ext.options(batching={"adaptive": False})(model).bind(), name="huge")
    (replica,) = replicas("Model", "huge")
    responses = [handle.remote(n) for n in range(1001)]
    wait_until(lambda: ray.get(replica.get_num_ongoing_requests.remote(), timeout=30) == 900, 120)
    ray.get(replica.check_health.remote(), timeout=30)
    for response in reversed(responses):
        response.cancel()


@pytest.mark.slow
@pytest.mark.release
def test_gauges_stay_though_they_are_not_set_again(cluster):
    handle = serve.run(apps.batched(lambda items: 0), name="steady", route_prefix=None)
    together(handle, [0])

    def exported():
        lines = [line for line in metrics().splitlines() if 'application="steady"' in line]
        names = "serve_ext_batch_size_in_use serve_batch_queue_length serve_ext_probe_deadline_s"
        return all(any(name in line for line in lines) for name in names.split())

    wait_until(exported)
    # Ray drops a gauge that has not been set for 20 s.
    for _ in range(25):
        time.sleep(1)
        metrics()
    wait_until(exported)
