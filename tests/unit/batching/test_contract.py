"""Stock behaviour that programs rely on, and what `serve_ext.batch` adds to it."""

import asyncio
import math

import numpy as np
import pytest
from ray import cloudpickle, serve
from ray.serve import batching, context
from ray.serve.exceptions import RayServeException

import serve_ext
from testkit.cluster import plugin_active
from testkit.simulation import now
from tests.unit.batching.test_faults import echo
from tests.unit.helpers import allow, in_request, outcomes, virtual


async def drain(stream):
    return [chunk async for chunk in stream]


@virtual
async def test_a_full_batch_goes_at_once():
    f = echo(serve.batch, max_batch_size=2, batch_wait_timeout_s=math.inf)
    assert (await outcomes(f(1), f(2)), now()) == ([1, 2], 0)


@virtual
async def test_the_wait_includes_time_behind_a_running_batch():
    f = echo(serve.batch, 0.3, max_batch_size=2, batch_wait_timeout_s=0.4)
    await outcomes(f(1), f(2), f(3))
    assert now() == pytest.approx(0.7, abs=0.002)


@virtual
async def test_a_burst_batches_without_a_wait():
    f = echo(serve.batch, batch_wait_timeout_s=0)
    await outcomes(*map(f, range(5)))
    assert f.batches == [[0, 1, 2, 3, 4]]


@virtual
async def test_concurrency_is_respected_and_can_be_changed():
    f = echo(serve_ext.batch, 1, max_batch_size=1, max_concurrent_batches=2)
    calls = asyncio.gather(*map(f, range(9)))
    await asyncio.sleep(0.5)
    assert len(f.batches) == f._get_curr_iteration_start_times().num_requests == 2
    with pytest.raises(ValueError, match="max_concurrent_batches must be"):
        f.set_max_concurrent_batches(0)
    f.set_max_concurrent_batches(4)
    await asyncio.sleep(0.1)
    assert len(f.batches) == 4
    f.set_max_concurrent_batches(1)
    await asyncio.sleep(1)
    assert len(f.batches) == 5
    await calls


@virtual
async def test_errors_reach_every_caller_and_nothing_is_retried():
    seen = []

    @serve.batch
    async def f(items):
        seen.extend(items)
        raise KeyError("no")

    assert [type(error) for error in await outcomes(f(1), f(2))] == [KeyError] * 2
    assert seen == [1, 2]


@pytest.mark.parametrize("results", [(1, 2), np.array([1, 2]), [ValueError(), 2]])
@virtual
async def test_valid_results(results):
    @serve.batch
    async def f(items):
        return results

    assert await asyncio.gather(f(1), f(2)) == list(results)


@virtual
async def test_a_wrong_length_and_a_wrong_call():
    @serve.batch
    async def f(items):
        return [len(items)] * 2

    with pytest.raises(RayServeException, match="2 results for 1 inputs"):
        await f(1)
    first, wrong, second = await outcomes(f("ab"), f(1, 2), f(items="cd"))
    assert (first, type(wrong), second) == (2, TypeError, 2)


@virtual
async def test_a_size_function_need_not_be_additive():
    def padded(texts):
        return len(texts) * max(map(len, texts))

    f = echo(serve.batch, max_batch_size=8, batch_size_fn=padded)
    *_, oversized = await outcomes(*map(f, ["a", "b", "ccc", "d", "e" * 9]))
    assert f.batches == [["a", "b"], ["ccc", "d"]]
    assert isinstance(oversized, RuntimeError)
    assert "Size of item is greater than max_batch_size" in str(oversized)


@virtual
async def test_lowering_the_size_refuses_a_queued_item_that_no_longer_fits():
    f = echo(serve.batch, 1, max_batch_size=10, batch_wait_timeout_s=1, batch_size_fn=sum)
    calls = asyncio.ensure_future(outcomes(f(10), f(6), f(2)))
    await asyncio.sleep(0.1)
    f.set_max_batch_size(5)
    _, refused, served = await calls
    assert (type(refused), served) == (RuntimeError, 2)


@virtual
async def test_setters_work_before_first_use_and_after():
    f = echo(serve.batch)
    f.set_max_batch_size(np.int64(2))
    await outcomes(*map(f, range(3)))
    f.set_max_batch_size(4.0)
    f.set_batch_wait_timeout_s(3)
    await outcomes(*map(f, range(3)))
    assert (f.batches, now()) == ([[0, 1], [2], [0, 1, 2]], pytest.approx(3.01, abs=0.003))


@virtual
async def test_request_and_trace_contexts_reach_the_handler(mocker):
    mocker.patch("serve_ext._ray.batching.is_tracing_enabled")
    tracing = mocker.patch("serve_ext._ray.tracing.BatchTraceContextManager")
    mocker.patch.object(batching, "get_trace_context", side_effect=[{"first": 1}, {"second": 2}])

    @serve.batch
    async def f(items):
        ids = [each._internal_request_id for each in context._get_serve_batch_request_context()]
        return [(serve.get_multiplexed_model_id(), ids)] * len(items)

    calls = (in_request(f, 0, model="m", request_id=name) for name in "ab")
    assert await outcomes(*calls) == [("m", ["a", "b"])] * 2
    tracing.assert_called_once_with({"first": 1})


@virtual
async def test_streams_enqueue_at_call_time_and_end_by_sentinel():
    finished = []

    @serve.batch()
    async def f(items):
        yield [1, 1, StopIteration]
        yield [StopAsyncIteration, 2, "unseen"]
        yield ["unseen", StopIteration, "unseen"]
        await asyncio.sleep(1)
        finished.append(True)

    assert [await drain(stream) for stream in (f(0), f(0), f(0))] == [[1], [1, 2], []]
    await asyncio.sleep(2)
    assert finished


@virtual
async def test_a_streams_error_follows_its_chunks():
    @serve.batch()
    async def f(items):
        yield items
        raise KeyError

    stream = f(1)
    assert await anext(stream) == 1
    with pytest.raises(KeyError):
        await anext(stream)


@virtual
async def test_debugging_accessors():
    f = echo(serve.batch)
    assert await f._is_batching_task_alive()
    assert "_drive" in await f._get_handling_task_stack()
    assert f._get_curr_iteration_start_times().num_requests == 0


@virtual
async def test_a_function_that_has_run_can_still_be_pickled():
    f = echo(serve_ext.batch, length_fn=len, isolate_errors=True)
    await f("a")
    assert await cloudpickle.loads(cloudpickle.dumps(f))("b") == "b"


@pytest.mark.parametrize(
    "make",
    [
        lambda: serve_ext.batch(length_fn=3),
        lambda: serve_ext.batch(isolate_errors="yes"),
        lambda: serve_ext.batch(max_batch_size="8"),
        lambda: serve_ext.batch(key_fn=3),
        lambda: serve_ext.batch(8),
    ],
)
def test_bad_arguments_fail_at_once(make):
    with pytest.raises(TypeError):
        make()


# Errors per item.


def picky(**settings):
    """Fails on negative items, quoting the whole batch."""

    @serve_ext.batch(max_batch_size=32, isolate_errors=True, **settings)
    async def function(items):
        function.runs += 1
        if min(items) < 0:
            raise ValueError(f"cannot take {items}")
        return items

    function.runs = 0
    return function


@pytest.mark.parametrize(
    ("bad", "most_runs"),
    [
        ({5}, 11),
        ({0, 31}, 21),
        (set(range(0, 32, 2)), 63),
        (set(range(31)), 44),
        (set(range(32)), 44),
    ],
)
@virtual
async def test_only_bad_items_fail_and_each_sees_only_its_own_input(bad, most_runs):
    f = picky()
    items = [-100 - n if n in bad else n for n in range(32)]
    for item, outcome in zip(items, await outcomes(*map(f, items)), strict=True):
        if item < 0:
            assert (str(outcome), outcome.__context__) == (f"cannot take [{item}]", None)
        else:
            assert outcome == item
    assert f.runs <= most_runs


@virtual
async def test_retries_stop_in_an_outage_and_resume_after_it():
    f = picky()
    for _ in range(3):
        f.runs = 0
        errors = await outcomes(*(f(-1 - n) for n in range(32)))
    assert f.runs == 3
    assert "withheld" in str(errors[-1])
    assert await f(1) == 1
    assert (await outcomes(f(-1), f(-2), f(-3), f(4)))[-1] == 4


@pytest.mark.parametrize("plugin", [True, False])
@virtual
async def test_a_returned_exception_is_raised_to_its_caller(plugin, mocker):
    mocker.patch.object(serve, "get_replica_context")().configure_mock(
        **{"_deployment_config.max_ongoing_requests": 99}
    )

    class Model:
        @serve_ext.batch(isolate_errors=True)
        async def f(self, items):
            return [KeyError(item) if item else item for item in items]

    with plugin_active(plugin):
        model = Model()
        good, bad = asyncio.ensure_future(model.f(0)), asyncio.ensure_future(model.f(1))
        if not plugin:
            model.f.set_max_batch_size(2)  # The stock queue waits by the wall clock.
        assert await good == 0
        with pytest.raises(KeyError):
            await bad


@virtual
async def test_streams_are_retried_only_before_their_first_chunk():
    @serve_ext.batch(isolate_errors=True)
    async def f(items):
        if "early" in items:
            raise ValueError(items)
        yield [KeyError() if item == "own" else item for item in items]
        if "late" in items:
            raise ValueError(items)

    good, early, own = await outcomes(*map(drain, map(f, ["good", "early", "own"])))
    assert (good, early.args, type(own)) == (["good"], (["early"],), KeyError)
    for error in await outcomes(drain(f("secret")), drain(f("late"))):
        assert "withheld" in str(error)
        assert (error.__cause__, error.__context__) == (None, None)


# Tuning, through the real queue.


@virtual
async def test_a_batch_that_cannot_grow_goes_now(mocker):
    allow(mocker, limit=2)
    f = echo(serve.batch, batch_wait_timeout_s=1)

    async def two_items():
        return await asyncio.gather(f(0), f(0))

    # One request with two items leaves room for another request.
    await asyncio.ensure_future(in_request(two_items, request_id="a"))
    assert now() == pytest.approx(1, abs=0.002)
    # Handle calls made for one upstream request share their id, but are two requests.
    await outcomes(in_request(f, 1, request_id="b"), in_request(f, 2, request_id="b"))
    assert now() == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize(("adaptive", "latency"), [(True, 0.01), (False, 0.11), ("auto", 0.11)])
@virtual
async def test_a_lone_client_stops_waiting(adaptive, latency, mocker):
    allow(mocker, adaptive=adaptive)
    f = echo(serve.batch, 0.01, batch_wait_timeout_s=0.1)
    latencies = []
    for _ in range(20):
        start = now()
        await f(0)
        latencies.append(now() - start)
    assert (latencies[0], latencies[-1]) == pytest.approx((0.11, latency), abs=0.002)


@pytest.mark.parametrize("model_s", [0.02, 0.001], ids=["overlapping", "never overlapping"])
@virtual
async def test_waiting_resumes_when_traffic_returns(model_s, mocker):
    allow(mocker, adaptive=True)
    f = echo(serve.batch, model_s, batch_wait_timeout_s=0.1)
    for _ in range(30):
        await f(0)
    calls = []
    for _ in range(800):
        calls.append(asyncio.ensure_future(f(0)))
        await asyncio.sleep(0.005)
    await asyncio.gather(*calls)
    assert [len(items) for items in f.batches[-6:-1]] == [10] * 5


@virtual
async def test_similar_lengths_share_a_batch_and_the_oldest_goes_first():
    f = echo(serve_ext.batch, max_batch_size=4, length_fn=len)
    long, short = "x" * 100, "x"
    *_, bad = await outcomes(*map(f, [long, short] * 4), f(None))
    assert (f.batches, type(bad)) == ([[long] * 4, [short] * 4], TypeError)


@virtual
async def test_a_learned_size_refuses_nothing(mocker):
    allow(mocker, adaptive=True)
    sizes = []

    @serve.batch(max_batch_size=64, batch_size_fn=sum)
    async def f(items):
        sizes.append(sum(items))
        await asyncio.sleep(0.001 * sum(items) ** 2)
        return items

    await asyncio.gather(*map(f, [2] * 1000))
    assert sizes[-1] <= 4
    assert await f(64) == 64


@virtual
async def test_a_setting_from_a_later_release_is_logged_once_and_the_rest_applies(said):
    for _ in range(2):

        @serve_ext.batch(isolate_errors=True)
        async def f(items):
            return [1 / item for item in items]

        vars(f.set_max_batch_size.__self__)["_serve_ext_batch"]["teleport"] = True
        bad, good = await outcomes(f(0), f(2))
        assert (type(bad), good) == (ZeroDivisionError, 0.5)
    assert ["teleport" in line for line in said] == [True]
