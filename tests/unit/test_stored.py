"""What an earlier release stored opens whole, and what this one stores names nothing private."""

import asyncio
import io
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray.serve._private.config import DeploymentConfig

import serve_ext
from serve_ext._core.settings import salvage
from serve_ext._ray import app_limits, ignored_keys, marker
from serve_ext._ray.profile import Profile
from tests.unit.helpers import on_a_real_loop, outcomes

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module", params=["ccaeb07", "3193bea", "fa291e0", "this release"])
def stored(request, tmp_path_factory):
    path = DATA / f"stored_by_{request.param}.pickle"
    if request.param == "this release":
        path = tmp_path_factory.mktemp("stored") / "new.pickle"
        subprocess.run([sys.executable, DATA / "store.py", path], check=True, capture_output=True)
    return pickle.loads(path.read_bytes())


@pytest.fixture
def model(stored):
    if stored["made with"] != (sys.version_info[:2], ray.__version__):
        pytest.skip("A class that is pickled by value runs only on the same Python and Ray.")
    return pickle.loads(stored["class"])()


def test_its_options_apply_as_they_were_written(stored):
    settings, problems = salvage(stored["options"])
    assert (settings.model_dump(exclude_unset=True), problems) == (stored["options"], [])


def test_its_config_has_its_marks_options_and_note(stored):
    router_config = {"request_router_kwargs": pickle.loads(stored["router kwargs"])}
    config = DeploymentConfig(request_router_config=router_config)
    config.user_configured_option_names.update(pickle.loads(stored["marks"]))
    profile = Profile().follow("Model", config)
    assert profile.features >= {"propagation", "router", "batching"}
    assert profile.settings.model_dump(exclude_unset=True) == stored["options"]
    node = app_limits.node("Model", config, profile.note)
    assert (node.limit, {"invert", "stream"} <= {each.name for each in node.batches}) == (5, True)


def test_a_key_that_ray_dropped_is_still_known(stored):
    private = {"_serve_ext_dropped": pickle.loads(stored["dropped"])}
    config = SimpleNamespace(autoscaling_config=SimpleNamespace(__pydantic_private__=private))
    assert ["stray" in each.message for each in ignored_keys.dropped(config)] == [True]


def test_each_public_name_is_todays(model):
    assert all(each is getattr(serve_ext, name) for name, each in model.names.items())
    assert model.statuses["batching"].state == "active"
    for name, each in getattr(model, "for_extensions", {}).items():
        assert each == getattr(serve_ext.extension, name)


@on_a_real_loop
async def test_its_batched_functions_run(model, either_queue):
    model.invert.set_max_concurrent_batches(2)
    good, bad = await outcomes(model.invert(2), model.invert(0))
    assert (good, type(bad), await anext(model.stream("chunk"))) == (
        0.5,
        ZeroDivisionError,
        "chunk",
    )
    if hasattr(model, "neighbours"):
        *by_sign, keyless = await outcomes(*map(model.neighbours, (1, -1, 2, 0)))
        assert (by_sign, type(keyless)) == ([[1, 2], [-1], [1, 2]], ZeroDivisionError)

        async def read(number):
            return [chunk async for chunk in model.count(number)]

        assert await asyncio.gather(read(0), read(5)) == [[0, 1], [5, 6]]


@pytest.mark.parametrize("stored", ["this release"], indirect=True)
def test_a_new_pickle_names_only_public_modules(stored):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            found = super().find_class(module, name)
            if name == "subimport":
                return lambda imported: modules.add(imported) or found(imported)
            return (lambda data: Recorder(io.BytesIO(data)).load()) if name == "loads" else found

    Recorder(io.BytesIO(stored["class"])).load()
    assert {each for each in modules if "serve_ext" in each} == {"serve_ext", "serve_ext.extension"}


def test_a_limit_that_an_earlier_release_raised_is_not_used_without_a_verdict_or_consent(stored):
    config = DeploymentConfig(max_ongoing_requests=64)
    config.user_configured_option_names.update(pickle.loads(stored["marks"]))
    has_verdict = "verdict" in marker.read_note(config)
    marker.write_note(config, {}, "options")
    assert app_limits.is_unread("Model", config) != has_verdict
    assert has_verdict or "Deploy it again" in app_limits.why_kept("Model", config)
    marker.write_note(config, {"batching": {"auto_limit": True}}, "options")
    assert not app_limits.is_unread("Model", config)
