"""The spans that Serve's own exporter writes, where its tracing is on."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from ray import serve

from testkit import apps
from testkit.cluster import wait_until
from tests.cluster.helpers import post

pytestmark = pytest.mark.slow


def spans_in(folder):
    for path in folder.glob("replica*Traced*_tracing.json"):
        text = path.read_text()
        while text.rstrip().endswith("\n}"):
            span, end = json.JSONDecoder().raw_decode(text)
            text = text[end:].lstrip()
            yield span


@pytest.mark.usefixtures("no_serve_afterwards")
def test_each_requests_trace_has_its_wait_and_its_batch(cluster):
    @serve.deployment(**apps.QUICK_EXIT)
    class Traced:
        @serve.batch(max_batch_size=3, batch_wait_timeout_s=60)
        async def predict(self, items):
            from opentelemetry import trace

            with trace.get_tracer("app").start_as_current_span("forward"):
                return await asyncio.sleep(0.05, items)

        async def __call__(self, request):
            return await self.predict(await request.json())

    serve.shutdown()
    cluster.start_serve(tracing_config={"enabled": True, "sampling_ratio": 1.0})
    serve.run(Traced.bind())
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: post(cluster, each), range(3))) == [0, 1, 2]

    def named(name):
        found = (
            each for each in spans_in(cluster.logs / "serve" / "spans") if name in each["name"]
        )
        return {each["context"]["trace_id"]: each for each in found}

    wait_until(lambda: len(named("replica_handle_request")) == 3)
    requests, waits = named("replica_handle_request"), named("wait for batch predict")
    batches = {
        key: each for key, each in named("batch predict").items() if "wait" not in each["name"]
    }
    assert requests.keys() == waits.keys() == batches.keys()
    for trace, batch in batches.items():
        assert (
            batch["parent_id"] == waits[trace]["parent_id"] == requests[trace]["context"]["span_id"]
        )
        assert waits[trace]["start_time"] <= waits[trace]["end_time"] == batch["start_time"]
        assert batch["attributes"] == {"function_name": "predict", "batch_size": 3}
    ((trace, forward),) = named("forward").items()
    assert forward["parent_id"] == batches.pop(trace)["context"]["span_id"]
    assert [each["links"][0]["context"]["trace_id"] for each in batches.values()] == [trace] * 2
