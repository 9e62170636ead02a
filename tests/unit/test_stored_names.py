"""What one release stores or sends, another can read."""

import pickle
import pkgutil
import textwrap

import pytest

from serve_ext._routing.adapter import replay, waitlist
from tests.unit.test_activation import python

# Defined in a script, so that it is pickled by value, along with all that it names.
MAKE = """
    import sys
    from ray import cloudpickle, serve
    import serve_ext
    from serve_ext import activate, batch, deactivate, options, status

    class Model:
        names = (activate, batch, deactivate, options, status)
        statuses = status()

        @batch(max_batch_size=4, length_fn=abs, isolate_errors=True, **{extras})
        async def invert(self, numbers):
            return [1 / number for number in numbers]

        @batch(isolate_errors=True)
        async def stream(self, items):
            yield items

    built = serve._private.build_app.build_app(
        options(deadline={{"max_s": 5}})(serve.deployment(Model)).bind(), name="app"
    )
    config = built.deployments[0]._deployment_config
    print(cloudpickle.dumps((Model, config.to_proto_bytes())).hex())
"""
USE = """
    import asyncio, pickle, sys
    from ray import serve
    import serve_ext
    from serve_ext._ray import marker

    Model, config = pickle.loads(bytes.fromhex(sys.stdin.read()))
    assert Model.names[-1] is serve_ext.status
    assert Model.statuses["batching"] == serve_ext.status()["batching"]
    config = serve._private.config.DeploymentConfig.from_proto_bytes(config)
    assert all(marker.is_marked(config, name) for name in ("propagation", "router", "batching"))
    assert config.request_router_config.request_router_kwargs == {
        "serve_ext": {"deadline": {"max_s": 5}}
    }

    async def use(model):
        model.invert.set_max_concurrent_batches(2)
        good, bad = await asyncio.gather(model.invert(2), model.invert(0), return_exceptions=True)
        print(good, type(bad).__name__, await anext(model.stream("chunk")))

    asyncio.run(use(Model()))
"""
RIGHT = ["0.5", "ZeroDivisionError", "chunk"]


def test_we_run_a_class_that_the_first_release_pickled(first_release):
    assert python(USE, stdin=first_release.python(MAKE.format(extras={}))) == RIGHT


def test_the_first_release_runs_a_class_that_we_pickled(first_release):
    (pickled,) = python(MAKE.format(extras={"overlap": True}))
    check = f"assert serve_ext.__file__.startswith({first_release.folder!r})"
    output = first_release.python(textwrap.dedent(USE) + check, stdin=pickled.encode())
    assert output.decode().split() == RIGHT


@pytest.mark.parametrize(
    "name",
    [
        "_decorators:_set_concurrency",
        "_decorators:batch",
        "_decorators:options",
        "_registry:Status",
        "_registry:activate",
        "_registry:active_names",
        "_registry:deactivate",
        "_registry:status",
        "_ray.marker:Marker",
        "_request:request",
        "_request:time_left",
        "_map:map",
        "_batching.threads:call",
        "_batching.threads:iterate",
        "_batching.keys:Failed",
        "_batching.keys:call_apart",
        "_batching.keys:stream_apart",
    ],
)
def test_pickled_names_stay_where_they_were_released(name):
    found = pkgutil.resolve_name(f"serve_ext.{name}")
    assert f"{found.__module__}:{found.__qualname__}" == f"serve_ext.{name}"
    assert pickle.loads(pickle.dumps(found)) is found


@pytest.mark.parametrize(
    "name",
    [
        "_ray.router:snapshot",
        "_ray.batch_queue:snapshot",
        "_hooks:Extension",
        "_hooks:after",
        "_ray.targets:APP_BUILT",
        "_ray.marker:is_marked",
    ],
)
def test_names_that_older_doctors_and_extensions_use_are_there(name):
    assert pkgutil.resolve_name(f"serve_ext.{name}")


def test_what_routers_and_replicas_send_keeps_its_spelling():
    assert (waitlist._TOKEN, waitlist.ROUTER_TAG) == ("serve_ext:line:1", "_serve_ext_router")
    assert replay._ATTEMPT == "_serve_ext_attempt"
