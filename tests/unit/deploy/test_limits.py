"""Limits as they are set when an app is built. No cluster is needed for that."""

import pytest
from fastapi import APIRouter, FastAPI
from ray import serve
from ray.serve._private.build_app import build_app
from ray.serve.config import AutoscalingConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

import serve_ext
from testkit.cluster import plugin_active
from tests.unit.helpers import logged


@serve.batch(max_batch_size=7)
async def module_level(items):
    return items


async def helper(item):
    return await module_level(item)


class Batched:
    @serve.batch(max_batch_size=32)
    async def __call__(self, items):
        return items


class Caller:
    def __init__(self, *handles):
        pass

    async def __call__(self, request):
        return self.prepare(request)

    def prepare(self, request):
        return request

    def reconfigure(self, config):
        pass


def bind(cls, *args, **options):
    return serve.deployment(**options)(cls).bind(*args)


def consenting(definition):
    return serve_ext.options(batching={"auto_limit": True})(serve.deployment(definition)).bind()


def limits(app):
    return [each.max_ongoing_requests for each in build_app(app, name="app").deployments]


def test_the_default_limit_is_sized_on_a_copy_and_explained(said):
    app = bind(Batched)
    assert limits(app) == [64]
    assert len(said) == 1
    assert "raised from 5 to 64" in said[0]
    with plugin_active(False):
        assert limits(app) == [5]


def test_every_kind_of_batched_function_counts():
    class Many(Batched):
        @serve_ext.batch(max_batch_size=4, max_concurrent_batches=3, isolate_errors=True)
        async def stream(self, items):
            yield items

        @logged
        @serve.batch(max_batch_size=3)
        async def decorated(self, items):
            return items

        async def indirect(self, item):
            return await helper(item), await module_level(item)

    class Overriding(Batched):
        async def __call__(self, item):
            return await super().__call__(item)

    assert limits(consenting(Many)) == [64 + 16 + 6 + 14]
    assert limits(bind(Overriding)) == [64]
    assert limits(bind(module_level)) == limits(bind(helper)) == [14]


def test_fastapi_routes_count():
    api, extra = FastAPI(), APIRouter()
    extra.post("/other")(helper)
    api.include_router(extra)

    @serve.ingress(api)
    class Ingress:
        @serve.batch(max_batch_size=8)
        async def predict(self, items):
            return items

    assert limits(bind(Ingress)) == [16 + 14]


def test_nothing_is_lowered(said):
    class Small:
        @serve.batch(max_batch_size=2)
        async def small(self, items):
            return items

    assert (limits(bind(Small)), limits(bind(Small, max_ongoing_requests=4))) == ([5], [4])
    assert said == []


@pytest.mark.parametrize(("budget", "limit"), [(4096, 64), (10, 20)])
def test_a_batch_in_other_units_is_sized_but_never_compared(budget, limit, said):
    class Tokens:
        @serve.batch(max_batch_size=budget, batch_size_fn=sum)
        async def tokens(self, items):
            return items

    assert (limits(bind(Tokens, max_ongoing_requests=4)), said) == ([4], [])
    assert limits(bind(Tokens)) == [limit]


@pytest.mark.parametrize("limit", [4, 5])
def test_a_users_limit_is_kept_and_the_conflict_explained(limit, said):
    model = serve.deployment(Batched).options(max_ongoing_requests=limit)
    assert limits(model.bind()) == [limit]
    assert f"max_ongoing_requests={limit} is below the 32" in said[0]
    assert "Set max_ongoing_requests=64" in said[0]
    with pytest.raises(RayServeException, match="is below the 32"):
        limits(serve_ext.options(batching={"on_conflict": "error"})(model).bind())


def test_sizing_can_be_turned_off(said):
    assert limits(
        serve_ext.options(batching={"auto_limit": False})(serve.deployment(Batched)).bind()
    ) == [5]
    assert "is below the 32" in said[0]


def test_callers_are_sized_for_what_is_downstream():
    middle = bind(Caller, {"nested": [bind(Batched, num_replicas=2)]}, name="Middle")
    assert limits(bind(Caller, middle, bind(Caller, name="Idle"))) == [64, 128, 5, 128]
    assert limits(bind(Caller, bind(Batched, max_ongoing_requests=40))) == [40, 40]


def test_a_caller_with_a_sync_handler_is_only_told(said):
    api = FastAPI()

    class Sync(Caller):
        def __call__(self, request):
            return self.handle.remote(request).result()

    @serve.ingress(api)
    class Routes:
        def __init__(self, handle):
            pass

        @api.get("/")
        def root(self):
            return self.handle.remote(0).result()

    for caller in (Sync, Routes):
        assert limits(bind(caller, bind(Batched))) == [64, 5]
        assert "from a `def` (test_limits.py:" in said[-1]


def test_a_caller_admits_no_more_than_its_callees_queue_can_hold(said):
    assert limits(bind(Caller, bind(Batched, max_queued_requests=20))) == [64, 20]
    assert "Batched would refuse more, by its max_queued_requests" in said[-1]
    assert limits(bind(Caller, bind(Batched, max_queued_requests=2))) == [64, 5]


def test_a_callers_own_small_limit_is_a_conflict(said):
    assert limits(bind(Caller, bind(Batched), max_ongoing_requests=8)) == [64, 8]
    assert "Caller: max_ongoing_requests=8 is below the 32" in said[-1]


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"autoscaling_config": {"max_replicas": 6}}, True),
        ({"num_replicas": "auto"}, True),
        ({"autoscaling_config": {"max_replicas": 6, "target_ongoing_requests": 2}}, False),
        ({"num_replicas": "auto", "autoscaling_config": {"target_ongoing_requests": 20}}, False),
    ],
)
def test_the_default_autoscaling_target(options, warns, said):
    limits(bind(Batched, **options))
    assert any("target_ongoing_requests to about 32" in line for line in said) == warns
    assert any("target_utilization" in line for line in said) == warns
    said.clear()
    on_capacity = serve_ext.options(autoscaling={"target_utilization": 0.7})
    limits(on_capacity(serve.deployment(**options)(Batched)).bind())
    assert not any("autoscales" in line for line in said)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"autoscaling_config": {"max_ongoing_requests": 6}}, "belongs on the deployment"),
        (
            lambda: {"autoscaling_config": AutoscalingConfig(max_ongoing_requests=6)},
            "6 is not in force",
        ),
        (
            lambda: {"num_replicas": "auto", "autoscaling_config": {"maxReplicas": 6}},
            "max_replicas?",
        ),
        (lambda: {"request_router_config": {"max_backof_s": 1}}, "max_backoff_s?"),
    ],
)
def test_keys_that_ray_drops_are_reported_at_deployment_time(make, message, said):
    apps = [bind(Caller, **make()), serve.deployment(Caller).options(**make()).bind()]
    assert not said
    for app in apps:
        limits(app)
    assert [message in line for line in said] == [True, True]


def test_a_sync_handler_is_known_by_what_names_refer_to(said):
    class SameName:
        def __init__(self, model):
            self.model = model

        def predict(self, item):
            return self.model.predict.remote(item).result()

    class NamedElsewhere(SameName):
        async def __call__(self, request):
            return await self.model.predict.remote(request.predict)

    class Recursive(SameName):
        def predict(self, item):
            return self.predict(item[0]) if type(item) is list else super().predict(item)

    for caller in (SameName, NamedElsewhere, Recursive):
        assert limits(bind(caller, bind(Batched))) == [64, 5]
        assert "predict calls another deployment from a `def`" in said[-1]


def test_a_helper_is_no_handler_however_the_class_reaches_it():
    class Helped(Caller):
        async def __call__(this, request):
            clean = [this.strip(each) for each in request]
            return Helped.split(clean), super().prepare(request), this.size

        @property
        def size(self):
            return self.measure()

        def strip(self, text): ...

        def measure(self): ...

        @staticmethod
        def split(texts): ...

    assert limits(bind(Helped, bind(Batched))) == [64, 64]


def test_a_member_objects_batch_counts_but_needs_consent(said):
    class Encoder:
        @serve.batch(max_batch_size=32)
        async def encode(self, texts): ...

    class Outer:
        def __init__(self):
            self.encoder = Encoder()

        async def __call__(self, text):
            return await self.encoder.encode(text)

    assert limits(bind(Outer)) == [5]
    assert "its batches stop at 5 of 32" in said[0]
    consenting = serve_ext.options(batching={"auto_limit": True})(serve.deployment(Outer))
    assert limits(consenting.bind()) == [64]


def test_an_attribute_is_not_the_global_of_the_same_name():
    async def by_attribute(request):
        return request.module_level, request.tests.unit.deploy.test_limits.module_level

    async def by_import(item):
        from tests.unit.deploy.test_limits import module_level as renamed

        return await renamed(item)

    async def by_relative_import(item):
        from . import test_limits

        return await test_limits.module_level(item)

    async def by_module(item):
        import tests.unit.deploy.test_limits

        return await tests.unit.deploy.test_limits.helper(item)

    async def by_alias(item):
        import tests.unit.deploy.test_limits as here

        return [await here.helper(each) for each in item]

    class Overriding(Batched):
        def __init__(self, other=None):
            self.other = other

        async def __call__(self, item):
            return super().__repr__(), await self.other.__call__.remote(item)

    assert limits(consenting(by_attribute)) == limits(consenting(Overriding)) == [5]
    for function in (by_import, by_relative_import, by_module, by_alias):
        assert limits(consenting(function)) == [14], function


def test_a_handle_to_another_app_is_not_this_apps_deployment():
    foreign = DeploymentHandle("Batched", "another app")
    app = bind(Caller, bind(Batched), bind(Caller, foreign, name="Other"))
    assert limits(app) == [64, 5, 64]


def test_no_limit_is_sized_to_where_probes_would_wait(said):
    class Huge:
        @serve.batch(max_batch_size=1024)
        async def __call__(self, items):
            return items

    strict = serve_ext.options(batching={"on_conflict": "error"})(serve.deployment(Huge))
    assert limits(strict.bind()) == [900]
    assert "or set max_ongoing_requests=2048 yourself" in said[-1]
    assert limits(bind(Caller, bind(Batched, num_replicas=50))) == [64, 900]
