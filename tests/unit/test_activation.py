import dataclasses
import os
import pickle
import re
import subprocess
import sys
import tempfile
import textwrap
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pytest
import wrapt
from ray import serve
from ray.serve._private.build_app import build_app
from ray.serve._private.config import DeploymentConfig

import serve_ext
from serve_ext import _activation
from serve_ext._hooks import Hook, Target
from serve_ext._ray import app_limits, extensions, marker
from tests.unit.deploy.test_limits import Batched, bind, limits

EXTENSIONS = [point.load() for point in entry_points(group="serve_ext.extensions")]
TARGETS = {hook.target for one in EXTENSIONS for part in (one, *one.parts) for hook in part.hooks}
ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent.parent / "data" / "stored_format_1.pickle"
MODEL = """
@serve.deployment
class Model:
    @serve.batch(max_batch_size=8)
    async def __call__(self, items):
        return items
"""


def python(*parts, stdin=None):
    """From a file, as the limit is raised only for code whose source can be read."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(*map(textwrap.dedent, parts), sep="\n", file=file, flush=True)
        run = f"import runpy; runpy.run_path({file.name!r}, run_name='__main__')"
        process = subprocess.run([sys.executable, "-c", run], capture_output=True, input=stdin)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout.decode().split()


def states():
    return {name: status.state for name, status in serve_ext.status().items()}


@pytest.fixture
def inactive(monkeypatch, mocker):
    serve_ext.deactivate()
    yield
    monkeypatch.undo()
    mocker.stopall()
    serve_ext.deactivate()
    serve_ext.activate()


@pytest.mark.parametrize("position", [0, 2], ids=["before ray", "after the decorators"])
def test_the_import_may_come_anywhere(position):
    parts = ["from ray import serve", MODEL + "app = Model.bind()"]
    parts.insert(position, "import serve_ext")
    parts.append("built = serve._private.build_app.build_app(app, name='a')")
    show = "print(built.deployments[0].max_ongoing_requests)"
    assert python(*parts, show) == ["16"]


def test_deactivating_restores_ray_and_activating_twice_wraps_once(inactive):
    originals = {target: target.resolve() for target in TARGETS}
    assert set(states().values()) == {"disabled"}
    assert not any(isinstance(each, wrapt.BaseObjectProxy) for each in originals.values())
    serve_ext.activate()
    serve_ext.activate()
    assert set(states().values()) == {"active"}
    serve_ext.deactivate()
    assert all(target.resolve() is original for target, original in originals.items())


@pytest.mark.parametrize(
    ("switch", "off", "limit"),
    [
        ("1", set(serve_ext.status()), 5),
        ("batching, router", {"batching", "router"}, 5),
        ("router", {"router"}, 64),
        ("0", set(), 64),
    ],
)
def test_the_switch(inactive, monkeypatch, switch, off, limit):
    monkeypatch.setenv("SERVE_EXT_DISABLE", switch)
    serve_ext.activate()
    assert {name for name, state in states().items() if state == "disabled"} == off
    assert limits(bind(Batched)) == [limit]


def test_a_misspelt_switch_is_pointed_out(inactive, monkeypatch, said):
    monkeypatch.setenv("SERVE_EXT_DISABLE", "routr")
    serve_ext.activate()
    assert "names 'routr'" in said[0]


EXTENSION_IN_THE_MANUAL = re.search(
    r"^```python\n(.*?)^```", (ROOT / "docs/internals/architecture.md").read_text(), re.M | re.S
)[1]


@pytest.fixture
def announcer(tmp_path, monkeypatch):
    """Installs the manual's extension, in a package that imports the plugin."""
    files = {
        "announcer/__init__.py": "",
        "announcer/helpers.py": "import serve_ext\nNAME = 'announcer'",
        "announcer/hooks.py": "from announcer.helpers import NAME\n" + EXTENSION_IN_THE_MANUAL,
        "announcer-1.dist-info/METADATA": "Name: announcer\nVersion: 1",
        "announcer-1.dist-info/entry_points.txt": (
            "[serve_ext.extensions]\nannouncer = announcer.hooks:EXTENSION"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


BUILD = (
    "from ray import serve\n"
    + MODEL
    + """
built = serve._private.build_app.build_app(Model.bind(), name="a")
print(built.deployments[0].max_ongoing_requests)
"""
)


@pytest.mark.parametrize("first", ["serve_ext", "announcer.hooks", "announcer.helpers"])
def test_an_extension_works_whichever_is_imported_first(announcer, first):
    assert python(f"import {first}", BUILD) == ["deploying", "Model", "16"]


def test_an_installed_extension_does_not_ask_for_the_plugin_on_an_apps_behalf(announcer):
    loaded = "__import__('serve_ext')._imported_by_loader = True"
    assert python(loaded, BUILD, "import serve_ext", BUILD) == ["5", "deploying", "Model", "16"]


def test_an_extension_that_fails_halfway_is_rolled_back(inactive, mocker):
    immutable = Hook(Target("builtins", "int.bit_length"), lambda *args: None)
    broken = dataclasses.replace(
        whole := extensions.BATCHING_EXTENSION, hooks=(*whole.hooks, immutable)
    )
    mocker.patch.object(extensions, "BATCHING_EXTENSION", broken)
    serve_ext.activate()
    assert states()["batching"] == "unsupported"
    assert limits(bind(Batched)) == [5]


def test_a_third_partys_broken_extension_harms_no_other(inactive, mocker):
    points = [
        EntryPoint("theirs", "no_such_module:X", "g"),
        *_activation.entry_points(group=_activation._GROUP),
    ]
    mocker.patch.object(_activation, "entry_points", return_value=points)
    mocker.patch.dict(_activation._statuses)
    serve_ext.activate()
    assert [name for name, state in states().items() if state != "active"] == ["theirs"]


@pytest.mark.parametrize("theirs_first", [True, False])
def test_foreign_wrappers_on_the_same_targets_coexist(inactive, theirs_first):
    calls = []

    def theirs(wrapped, instance, args, kwargs):
        calls.append(1)
        return wrapped(*args, **kwargs)

    functions = [target for target in TARGETS if callable(target.resolve())]
    if not theirs_first:
        serve_ext.activate()
    handles = {
        each: wrapt.wrap_function_wrapper(each.module, each.path, theirs) for each in functions
    }
    try:
        serve_ext.activate()
        assert set(states().values()) == {"active"}
        assert limits(bind(Batched)) == [64]
        serve_ext.deactivate()
        calls.clear()
        assert limits(bind(Batched)) == [5]
        assert calls
    finally:
        for target, handle in handles.items():
            wrapt.unwrap_object(target.module, target.path, handle)


def test_a_fault_at_build_time_leaves_the_app_deployable(mocker, faults):
    mocker.patch.object(app_limits, "survey", side_effect=ZeroDivisionError)
    assert limits(bind(Batched)) == [5]
    assert faults.pop() == "sizing an app's limits"


def test_local_testing_mode():
    @serve_ext.options(batching={"adaptive": False})
    @serve.deployment
    class Model:
        @serve_ext.batch(max_batch_size=8, batch_wait_timeout_s=60, isolate_errors=True)
        async def __call__(self, items):
            return [8 // item for item in items]

    handle = serve.run(Model.bind(), _local_testing_mode=True)
    bad, *good = [handle.remote(item) for item in range(8)]
    assert [each.result(timeout_s=30) for each in good] == [8, 4, 2, 2, 1, 1, 1]
    with pytest.raises(ZeroDivisionError):
        bad.result(timeout_s=30)


# What the controller checkpoints.


def test_what_format_1_stored_still_loads():
    """The file is never to be regenerated: it stands for checkpoints that users hold."""
    names, payload = pickle.loads(STORED.read_bytes())
    config = DeploymentConfig()
    config.user_configured_option_names.update(names)
    assert all(marker.is_marked(config, name) for name in ("propagation", "router", "batching"))
    assert any(isinstance(name, marker.Marker) for name in names)
    assert pickle.loads(payload) == {"serve_ext": {"deadline": {"max_s": 5}}}
    node = app_limits.node("Model", config, marker.read_note(config))
    assert (node.batches[0].size, node.calls, node.limit) == (32, ("Other",), 5)


@pytest.mark.parametrize(
    ("mode", "installed", "imported"), [(1, True, True), (1, False, False), (0, True, False)]
)
def test_a_loader_imports_only_in_workers_and_survives_a_missing_package(mode, installed, imported):
    script = f"""
        import pickle, sys, ray
        worker = ray._private.worker
        worker.global_worker.mode = [worker.SCRIPT_MODE, worker.WORKER_MODE][{mode}]
        if not {installed}:
            sys.meta_path.insert(0, type("No", (), dict(find_spec=lambda name, *_: exec(
                "raise ImportError" if name == "serve_ext" else ""))))
        names, payload = pickle.load(sys.stdin.buffer)
        worker.global_worker.mode = None
        plain = all(type(name) is str for name in names)
        print("serve_ext" in sys.modules, not plain, list(pickle.loads(payload)))
    """
    assert python(script, stdin=STORED.read_bytes()) == [str(imported)] * 2 + ["['serve_ext']"]


def test_a_worker_that_only_a_loader_activated_builds_stock_apps(mocker):
    mocker.patch.object(serve_ext, "_imported_by_loader", True, create=True)
    assert _activation.is_asked_for()
    ours = {name: module for name, module in sys.modules.items() if name.startswith("serve_ext")}
    mocker.patch.object(_activation, "sys", modules=ours)
    deployment = build_app(bind(Batched), name="app").deployments[0]
    assert not marker.is_marked(deployment._deployment_config)
