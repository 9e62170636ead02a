"""On a Ray whose code differs, only the parts that need that code step aside."""

import json
import os
import subprocess
import sys

import pytest

from serve_ext._ray import features, fingerprints
from serve_ext._ray.fingerprints import definition_in, fingerprint
from testkit import verify_ray
from testkit.other_rays import INSTALLED, RELEASES, copy_of_ray

PROGRAM = """
import json
from ray import serve
import serve_ext

@serve.deployment
class Model:
    @serve.batch(max_batch_size=8)
    async def __call__(self, items):
        return [2 * item for item in items]

built = serve._private.build_app.build_app(Model.bind(), name="a")
print(json.dumps({
    "limit": built.deployments[0].max_ongoing_requests,
    "off": serve_ext._activation.stepped_aside,
    "status": " ".join(each.reason for each in serve_ext.status().values()),
}))
"""


def run_on(release, folder, *arguments, **variables):
    (folder / "program.py").write_text(PROGRAM)
    variables |= {"PYTHONPATH": copy_of_ray(folder / "copy", RELEASES[release].edit)}
    command = [sys.executable, *(arguments or [folder / "program.py"])]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("release", RELEASES)
def test_only_the_parts_that_need_the_changed_code_are_off_and_say_why(release, tmp_path):
    process, off = run_on(release, tmp_path), RELEASES[release].off
    seen = json.loads(process.stdout)
    assert seen["off"].keys() == set(off)
    assert seen["limit"] == (5 if features.WINDOW in off else 16)
    lines = [line for line in process.stderr.splitlines() if " is off, as it needs " in line]
    # Three extensions hook the function that applies YAML.
    assert len(lines) == (
        3 if release == "YAML" else min(1, len(off)) + (release == "probe deadline")
    )
    for name, cause, cost in seen["off"].values():
        assert f"{name} is off" in " ".join(lines) or f"So is {name}." in " ".join(lines)
        assert cause in seen["status"]
        assert cost in seen["status"]
        assert cost in " ".join(lines)
    if features.WINDOW in off:
        assert (
            "max_ongoing_requests" in process.stderr.replace("".join(lines), "").split("Model")[1]
        )


def test_every_part_has_such_a_release():
    parts = {value for name, value in vars(features).items() if name.isupper()}
    assert parts <= {name for release in RELEASES.values() for name in release.off}


def test_with_consent_the_changed_code_is_used(tmp_path):
    seen = json.loads(run_on("batch queue", tmp_path, SERVE_EXT_TRUST="1").stdout)
    assert (seen["off"], seen["limit"]) == ({}, 16)


SOURCE = b"""
class Queue:
    async def put(self, item, *, timeout_s=None):
        return f"{item!r:>{timeout_s}} is " "put", b"x", 1.5, [each for each in item if each], ...
"""


def of(source):
    return fingerprint(definition_in(source, "Queue.put"))


def test_a_fingerprint_is_the_same_on_every_python():
    """`make matrix` runs this on the oldest and the newest."""
    assert of(SOURCE) == "e4e0260e56ced431"


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        (b"None):", b'None):  # A comment.\n        """A docstring."""', False),
        (b"self, item,", b"\n  self,\n  item: list,\n", False),
        (b'is " "put"', b'is put"', False),
        (b"self, item", b"item, self", True),
        (b"1.5", b"2.5", True),
        (b"async def", b"def", True),
        (b"!r", b"", True),
        (b"    async", b"    @cached\n    async", True),
    ],
)
def test_a_fingerprint_follows_the_code_and_not_its_layout(old, new, matters):
    assert (of(SOURCE.replace(old, new)) != of(SOURCE)) == matters


def test_every_piece_is_recorded_for_each_supported_ray():
    for piece in verify_ray.users_of_pieces():
        known = fingerprints.recorded()[piece.name].values()
        minors = {release[:9] for each in known for release in each["releases"]}
        assert piece.module.startswith("uvicorn") or minors >= {
            f"ray==2.{n}" for n in range(58, 62)
        }


VERIFYING = """
import sys, pathlib
from testkit import verify_ray
verify_ray.fingerprints.recorded()
verify_ray.fingerprints.RECORD = pathlib.Path(sys.argv[1])
# In place of a download, the installed Ray is the verified one.
verify_ray.downloaded = lambda release, downloads: pathlib.Path(sys.argv[2]).parent
sys.exit(verify_ray.main(["--", sys.executable, "-c", sys.argv[3]]))
"""


@pytest.mark.parametrize("passes", [True, False])
def test_a_ray_is_recorded_only_if_the_tests_pass_with_its_changed_parts_on(passes, tmp_path):
    tests = f"import serve_ext; assert not serve_ext._activation.stepped_aside and {passes}"
    record = tmp_path / "record.json"
    process = run_on("batch queue", tmp_path, "-c", VERIFYING, record, INSTALLED, tests)
    assert "=== ray.serve.batching._BatchQueue, for the batch queue" in process.stdout
    assert "\n+        _is_new = True" in process.stdout
    assert (process.returncode == 0, record.exists()) == (passes, passes)
    if passes:
        name = "ray.serve.batching._BatchQueue"
        assert len(json.loads(record.read_text())[name]) == len(fingerprints.recorded()[name]) + 1
