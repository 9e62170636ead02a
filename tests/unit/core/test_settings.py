import math

import pytest
from ray import serve
from ray.serve._private.build_app import build_app
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import RequestRouter

import serve_ext
from serve_ext._core.settings import DeadlineSettings, Settings, salvage
from serve_ext._ray.profile import settings_of


class Strict(RequestRouter):
    def initialize_state(self, depth=1):
        pass

    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [candidate_replicas]


def deployment(**options):
    return serve.deployment(**options)(lambda: None)


def router_config(deployment):
    return deployment._deployment_config.request_router_config


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"deadline": {"maximum_s": 1}}, "no key 'maximum_s'. Did you mean 'max_s'"),
        ({"deadline": {"initial_s": "1"}}, "initial_s is '1'. Use a number"),
        ({"deadline": {"initial_s": True}}, "initial_s is True"),
        ({"deadline": {"max_s": math.nan}}, "max_s is nan"),
        ({"deadline": {"max_s": math.inf}}, "max_s is inf"),
        ({"deadline": {"max_s": 10**400}}, "max_s is 1000"),
        ({"deadline": {"initial_s": -1}}, "initial_s is -1"),
        ({"deadline": {"multiplier": 0.5}}, "1 or more"),
        ({"deadline": {"initial_s": 2, "max_s": 1}}, "Raise max_s or lower initial_s"),
        ({"deadline": 3}, "Use a mapping"),
        ({"batching": {"on_conflict": "raise"}}, "'warn' or 'error'"),
        ({"batching": {"adaptive": "no"}}, "true, false or 'auto'"),
    ],
)
def test_bad_options_fail_at_once_with_the_key_and_the_remedy(given, message):
    with pytest.raises(ValueError, match=message):
        serve_ext.options(**given)


def test_rays_own_deadlines_are_the_defaults():
    assert DeadlineSettings().over(0.3, 7) == DeadlineSettings(initial_s=0.3, max_s=7)
    assert DeadlineSettings(initial_s=9).over(0.3, 7) == DeadlineSettings(initial_s=9, max_s=9)


def test_options_merge_and_keep_the_users_router_config():
    original = deployment(
        request_router_config={"max_backoff_s": 3, "request_router_kwargs": {"a": 1}}
    )
    once = serve_ext.options(deadline={"max_s": 5})(original)
    twice = router_config(serve_ext.options(deadline={"multiplier": 3})(once))
    ours = {"deadline": {"max_s": 5, "multiplier": 3}}
    assert (twice.max_backoff_s, twice.request_router_kwargs) == (3, {"a": 1, "serve_ext": ours})
    assert router_config(original).request_router_kwargs == {"a": 1}


@pytest.mark.parametrize(
    ("later", "max_s", "multiplier"),
    [(None, 5, 3), ({"deadline": {"max_s": 7}}, 7, 3), ({"deadline": {"max_s": "x"}}, 5, 3)],
)
def test_a_later_router_config_keeps_the_options_that_it_does_not_name(later, max_s, multiplier):
    original = serve_ext.options(deadline={"max_s": 5, "multiplier": 3})(deployment())
    kwargs = {"serve_ext": later} if later else {}
    changed = original.options(request_router_config={"request_router_kwargs": kwargs})
    deadline = settings_of("name", changed._deployment_config).deadline
    assert (deadline.max_s, deadline.multiplier) == (max_s, multiplier)


def test_options_in_the_wrong_place():
    with pytest.raises(TypeError, match=r"above @serve\.deployment"):
        serve_ext.options()(type("Model", (), {}))


def test_a_router_that_would_choke_on_our_key_is_caught_and_never_given_it():
    strict = deployment(request_router_config=RequestRouterConfig(request_router_class=Strict))
    with pytest.raises(ValueError, match=r"Add \*\*kwargs"):
        serve_ext.options(deadline={"max_s": 5})(strict)
    assert (
        router_config(build_app(strict.bind(), name="a").deployments[0]).request_router_kwargs == {}
    )


def test_options_written_by_hand_are_checked_at_build_time():
    bad = deployment(
        request_router_config={"request_router_kwargs": {"serve_ext": {"dedline": {}}}}
    )
    with pytest.raises(ValueError, match="Did you mean 'deadline'"):
        build_app(bad.bind(), name="a")


def test_at_run_time_bad_options_are_logged_once_and_change_nothing(said):
    last = None
    for max_s in (5, "long", "long"):
        section = {"request_router_kwargs": {"serve_ext": {"deadline": {"max_s": max_s}}}}
        config = deployment(request_router_config=section)._deployment_config
        assert (last := settings_of("Model", config, last)).deadline.max_s == 5
    assert len(said) == 1


@pytest.mark.parametrize(
    "later",
    [
        {"teleport": {"on": True}},
        {"batching": {"teleport": True}},
        {"batching": {"on_conflict": "teleport"}},
        {"batching": "teleport"},
    ],
)
def test_what_a_later_release_wrote_is_logged_once_and_the_rest_applies(later, said):
    section = {"request_router_kwargs": {"serve_ext": {"deadline": {"max_s": 5}, **later}}}
    written = deployment(request_router_config=section)
    for _ in range(2):
        options = settings_of("Model", written._deployment_config)
        assert options == Settings(deadline={"max_s": 5})
    assert ["teleport" in line for line in said] == [True]
    with pytest.raises(ValueError, match="teleport"):
        build_app(written.bind(), name="a")


@pytest.mark.parametrize("order", [1, -1])
def test_stacked_options_are_judged_together(order):
    stacked = deployment()
    for part in [{"max_s": 0.05}, {"initial_s": 0.01}][::order]:
        stacked = serve_ext.options(deadline=part)(stacked)
    (built,) = build_app(stacked.bind(), name="a").deployments
    assert settings_of("a", built._deployment_config).deadline == DeadlineSettings(
        initial_s=0.01, max_s=0.05
    )

    alone = serve_ext.options(deadline={"max_s": 0.05})(deployment())
    with pytest.raises(ValueError, match="Raise max_s or lower initial_s"):
        build_app(alone.bind(), name="a")


def with_functions(**functions):
    class Model:
        @serve.batch(max_batch_size=8)
        async def __call__(self, items):
            return [len(items)] * len(items)

    return serve_ext.options(batching={"functions": functions})(serve.deployment(Model))


def test_a_functions_size_is_set_by_name_and_the_limit_follows():
    model = with_functions(__call__={"max_batch_size": 20})
    model = serve_ext.options(batching={"functions": {"__call__": {"batch_wait_timeout_s": 9}}})(
        model
    )
    (built,) = build_app(model.bind(), name="a").deployments
    assert built.max_ongoing_requests == 40
    handle = serve.run(model.bind(), _local_testing_mode=True)
    assert {each.result() for each in [handle.remote(n) for n in range(20)]} == {20}


@pytest.mark.parametrize(
    ("functions", "says"),
    [
        ({"embed": {}}, "'embed', which is no batched function .* Use one of: __call__"),
        ({"f": 4}, r"functions\.f is 4\. Use a mapping with: max_batch_size"),
        ({"f": {"max_batch_size": 0}}, r"f\.max_batch_size is 0\. Use a whole number"),
        ({"f": {"batch_wait_timeout_s": "1"}}, "Use a number of seconds"),
        ({"f": {"max_batchsize": 1}}, "Did you mean 'max_batch_size'"),
    ],
)
def test_bad_functions_are_named(functions, says):
    with pytest.raises(serve_ext.OptionsError, match=says):
        build_app(with_functions(**functions).bind(), name="a")


def test_one_bad_setting_of_a_function_leaves_the_others_in_force():
    functions = {
        "f": {"max_batch_size": 4, "later": 1},
        "g": {"max_batch_size": "x"},
        3: {},
        "h": 1,
    }
    options, problems = salvage({"batching": {"functions": functions}})
    kept = options.model_dump(exclude_unset=True)["batching"]["functions"]
    assert (kept, len(problems)) == ({"f": {"max_batch_size": 4}, "g": {}}, 4)


def test_a_low_limit_is_no_conflict_for_a_deployment_that_maps_lists(said):
    @serve_ext.options(batching={"on_conflict": "error"})
    @serve.deployment(max_ongoing_requests=2)
    class Model:
        @serve.batch(max_batch_size=32)
        async def embed(self, items): ...

        async def __call__(self, items):
            return await serve_ext.map(self.embed, items)

    (built,) = build_app(Model.bind(), name="a").deployments
    assert (built.max_ongoing_requests, said) == (2, [])
