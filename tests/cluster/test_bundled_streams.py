"""Streams and calls in bundles, over each of Ray's two transports."""

import asyncio
import logging
import os

import pytest
import ray
import requests
from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve._private.router import AsyncioRouter
from starlette.responses import StreamingResponse

import serve_ext
from serve_ext import _activation
from serve_ext._ray import features
from serve_ext._ray.stand_ins import assignment
from serve_ext._transport import sender, wire
from testkit.actors import inside, proxies, replicas, stats
from testkit.apps import QUICK_EXIT
from testkit.cluster import wait_until
from tests.cluster.helpers import HAPROXY

both_transports = pytest.mark.parametrize("by_reference", [True, False], ids=["actor", "gRPC"])
with_stand_ins = pytest.mark.skipif(
    not _activation.is_on(features.PROXY_MESSAGES), reason="This Ray has not been verified"
)


@serve_ext.options(transport={"bundle": True})
@serve.deployment(max_ongoing_requests=100, **QUICK_EXIT)
class Model:
    def __init__(self):
        self.events, self.opened = [], asyncio.Event()

    async def seen(self):
        return self.events

    async def open(self):
        self.opened.set()

    @serve.batch(max_batch_size=16, batch_wait_timeout_s=60)
    async def steps(self, numbers):
        for step in range(20):
            await asyncio.sleep(0.05)
            yield [(number, step) for number in numbers]

    async def in_step(self, number):
        async for each in self.steps(number):
            yield each
        if number == 3:
            raise KeyError(number)

    async def large(self, count):
        for number in range(count):
            self.events = [number + 1]
            yield bytes(30_000)

    async def wait(self, path):
        with open(path, "a") as file:
            file.write("began ")
        await self.opened.wait()

    async def __call__(self, request):
        async def lines():
            try:
                yield "first\n"
                await self.opened.wait()
            finally:
                self.events.append("closed")

        return StreamingResponse(lines())


def bundled():
    rows = (row for each in replicas("Model") for row in stats(each, "serve_ext_bundle_size"))
    return sum(row["total"] for row in rows)


def deployed(by_reference):
    handle = serve.run(Model.bind()).options(_by_reference=by_reference)
    wait_until(lambda: [handle.seen.remote().result(timeout_s=60), bundled()][1])
    return handle


@pytest.mark.smoke
@pytest.mark.core
@both_transports
def test_the_chunks_of_one_step_share_a_message_and_an_error_ends_only_its_stream(
    cluster, mocker, by_reference
):
    handle = deployed(by_reference).options(stream=True)
    sort, groups = sender.Sender._sort, []

    def noting(self, events, channel):
        groups.append(sum(event == wire.VALUE for _, event, _ in events))
        sort(self, events, channel)

    mocker.patch.object(sender.Sender, "_sort", noting)
    streams = [handle.in_step.remote(number) for number in range(16)]
    for number, stream in enumerate(streams):
        assert [next(stream) for _ in range(20)] == [(number, step) for step in range(20)]
        with pytest.raises(KeyError if number == 3 else StopIteration):
            next(stream)
    assert sum(groups) >= 16 * 20
    assert max(groups) >= 16


@pytest.mark.slow
def test_a_bundled_stream_can_be_turned_into_references_at_any_point(cluster):
    handle = deployed(True).options(stream=True)
    streams = [handle.in_step.remote(number) for number in range(16)]
    assert next(streams[0]) == (0, 0)
    early = streams[0]._to_object_ref_gen_sync()
    assert list(streams[1]) == [(1, step) for step in range(20)]
    late = streams[2]._to_object_ref_gen_sync()
    assert isinstance(late, ray.ObjectRefGenerator)
    assert ray.get(list(early)) == [(0, step) for step in range(1, 20)]
    assert ray.get(list(late)) == [(2, step) for step in range(20)]
    with pytest.raises(KeyError):
        ray.get(list(streams[3]._to_object_ref_gen_sync()))


@pytest.mark.slow
def test_over_grpc_a_stream_that_is_not_read_is_held_back_and_others_go_on(cluster):
    shared_loop = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}
    serve.run(Model.options(ray_actor_options={"runtime_env": {"env_vars": shared_loop}}).bind())

    async def scenario():
        handle = serve.handle.DeploymentHandle("Model", "default")
        handle._init(_run_router_in_separate_loop=False)
        handle = handle.options(_by_reference=False)
        for _ in range(200):
            await handle.seen.remote()
        stream, before = handle.options(stream=True).large.remote(1000), None
        await anext(stream)
        while before != (before := await handle.seen.remote()):
            await asyncio.sleep(0.5)
        rest = [_ async for _ in stream]
        await handle.shutdown_async()
        return before[0], len(rest)

    made, read = asyncio.run(scenario())
    assert bundled()
    assert (made <= wire.STREAM_WINDOW / 30_000 + 1, read) == (True, 999)


@pytest.mark.slow
@both_transports
def test_a_call_whose_replica_dies_fails_as_on_rays_path_and_ran_once(
    cluster, tmp_path, by_reference
):
    handle, path = deployed(by_reference), tmp_path / "began"
    responses = [handle.wait.remote(path) for _ in range(8)]
    wait_until(lambda: path.exists() and len(path.read_text().split()) == 8)
    os.kill(inside(replicas("Model")[0], os.getpid), 9)
    for response in responses:
        with pytest.raises((ActorDiedError, ActorUnavailableError)):
            response.result(timeout_s=60)
    assert handle.seen.remote().result(timeout_s=60) == []
    assert len(path.read_text().split()) == 8


@with_stand_ins
@both_transports
def test_a_request_that_need_not_wait_gets_no_task_in_its_router(cluster, mocker, by_reference):
    handle = deployed(by_reference)
    assign = mocker.spy(AsyncioRouter, "assign_request")
    assert [handle.seen.remote().result(timeout_s=60) for _ in range(5)] == [[]] * 5
    assert assign.call_count == 0
    with serve_ext.request(timeout_s=60):
        handle.seen.remote().result(timeout_s=60)
    assert assign.call_count == 1


@with_stand_ins
@pytest.mark.slow
def test_a_lone_caller_goes_straight_to_rays_path_until_there_is_a_crowd(cluster, mocker):
    handle = serve.run(serve_ext.options(transport={"bundle": "auto"})(Model).bind())
    handle = handle.options(_by_reference=False)
    for _ in range(20):
        handle.seen.remote().result(timeout_s=60)
    detour = mocker.spy(assignment.Inbox, "add")
    handle.seen.remote().result(timeout_s=60)
    assert not detour.call_count

    def after_a_crowd():
        responses = [handle.seen.remote() for _ in range(60)]
        assert [each.result(timeout_s=60) for each in responses] == [[]] * 60
        return detour.call_count

    wait_until(after_a_crowd)


@with_stand_ins
@pytest.mark.skipif(HAPROXY, reason="There is no proxy")
def test_a_stream_by_http_gets_no_task_for_its_next_chunk_and_hears_of_a_disconnect(cluster):
    def tasks():
        waiting = (each for each in asyncio.tasks._all_tasks.copy() if not each.done())
        return {getattr(task.get_coro(), "__name__", "") for task in waiting}

    handle = deployed(True)
    for _ in range(3):
        with requests.get(cluster.url, stream=True, timeout=60) as response:
            lines = response.iter_lines()
            assert next(lines) == b"first"
            in_proxy, in_replica = (
                inside(*proxies().values(), tasks),
                inside(replicas("Model")[0], tasks),
            )
    assert "run_asgi" in in_proxy
    assert not {"_await_response_anext", "wait_for_message"} & (in_proxy | in_replica)
    wait_until(lambda: handle.seen.remote().result(timeout_s=60) == ["closed"] * 3)


@with_stand_ins
def test_the_lines_of_requests_that_end_together_are_one_write_to_the_replicas_file(cluster):
    def count_writes():
        stream = logging.getLogger("ray.serve").handlers[-1].target.stream
        write, stream.lines = stream.write, []
        stream.write = lambda text: stream.lines.append(text.count("CALL in_step")) or write(text)

    handle = deployed(True).options(stream=True)
    inside(replica := replicas("Model")[0], count_writes)
    for stream in [handle.in_step.remote(number) for number in range(4, 20)]:
        assert len(list(stream)) == 20
    lines = inside(replica, lambda: logging.getLogger("ray.serve").handlers[-1].target.stream.lines)
    assert (sum(lines), max(lines) > 1) == (16, True)


@with_stand_ins
@pytest.mark.smoke
@pytest.mark.core
@pytest.mark.skipif(not HAPROXY, reason="Only HAProxy sends requests straight to a replica")
def test_a_request_from_haproxy_gets_no_task_to_listen_and_hears_of_a_disconnect(cluster):
    def tasks():
        waiting = (each for each in asyncio.tasks._all_tasks.copy() if not each.done())
        return {getattr(task.get_coro(), "__name__", "") for task in waiting}

    handle = deployed(True)
    with requests.get(cluster.url, stream=True, timeout=60) as response:
        lines = response.iter_lines()
        assert next(lines) == b"first"
        in_replica = inside(replicas("Model")[0], tasks)
    assert in_replica & {"call_asgi", "_fetch_until_disconnect"} == {"call_asgi"}
    wait_until(lambda: handle.seen.remote().result(timeout_s=60) == ["closed"])
