"""`--fix` and `--diff`."""

import copy
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from serve_ext._cli import main
from tests.unit.check.samples import APP, FAULTY, SERVICE, deployment, indented

MODEL = APP + "    deployments:\n      - name: Model\n"
FIXED = MODEL + "        autoscaling_config: {}\n        max_ongoing_requests: 6\n"


@pytest.fixture
def fix(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags):
        path = Path("serve.yaml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["check", "--fix", *flags, "serve.yaml"])
        said, after = capsys.readouterr().out, path.read_bytes()
        main(["check", "--fix", *flags, "serve.yaml"])
        assert (": fixed" in capsys.readouterr().out, path.read_bytes()) == (False, after)
        return code, after if isinstance(content, bytes) else after.decode(), said

    return run


def block(text):
    return MODEL + indented(text, 8)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FAULTY, FIXED),
        (block("'numReplicas' :  3 # a\n"), block("'num_replicas' :  3 # a\n")),
        (
            block("max_concurrent_queries: &n 9\nuser_config: *n"),
            block("max_ongoing_requests: &n 9\nuser_config: *n"),
        ),
        (
            block("# above\nmin_replicas: 2  # beside\n\nmax_replicas: 3\n# below\n"),
            block(
                "# above\n\nautoscaling_config:\n  max_replicas: 3\n  min_replicas: 2  # beside\n"
                "# below\n"
            ),
        ),
        (
            block(
                "env_vars:\n    A: |\n        b\n\n        c\nray_actor_options:\n    num_cpus: 1\n"
            ),
            block(
                "ray_actor_options:\n    num_cpus: 1\n    runtime_env:\n      env_vars:\n"
                "          A: |\n              b\n\n              c\n"
            ),
        ),
        (
            block("num_gpus: 1  # why\nray_actor_options: {num_cpus: 2}\n"),
            block("# why\nray_actor_options: {num_cpus: 2, num_gpus: 1}\n"),
        ),
        (
            deployment(
                "num_gpus: 1, autoscaling_config: {max_queued_requests: 3, max_replicas: 2}"
            ),
            deployment(
                "autoscaling_config: {max_replicas: 2}, max_queued_requests: 3, "
                "ray_actor_options: {num_gpus: 1}"
            ),
        ),
        (
            "applications:\n- pip:\n  - a\n  import_path: a:b\n",
            "applications:\n- runtime_env:\n    pip:\n    - a\n  import_path: a:b\n",
        ),
        (
            "applications:\n- host: a\n  import_path: a:b\n",
            "applications:\n- import_path: a:b\nhttp_options:\n  host: a\n",
        ),
        ("port: 1\nhttp_option:\n  hots: a\n" + APP, "http_options:\n  host: a\n  port: 1\n" + APP),
        (block("route_prefix: /a\n"), MODEL + "    route_prefix: /a\n"),
        (
            '{"host": "a", "applications": [{"import_path": "a:b"}]}',
            '{"applications": [{"import_path": "a:b"}], "http_options": {"host": "a"}}',
        ),
    ],
)
def test_every_other_byte_stays(fix, before, after):
    assert fix(before)[:2] == (0, after)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_block_in_a_file_as_people_save_it(fix, encoding, newline):
    def saved(config):
        text = f"# \U0001f600\n{SERVICE}  serveConfigV2: |  # a\n\n{indented(config, 6)}   \n  b: 1"
        mark = "\ufeff" * (encoding == "utf-16-be")
        return (mark + text).replace("\n", newline).encode(encoding)

    code, after, said = fix(saved(FAULTY))
    assert (code, after) == (0, saved(FIXED))
    assert said.startswith("serve.yaml:12:17: fixed: moved max_ongoing_requests to applications[0]")
    assert "was 5 (unless the code sets it), and is now 6." in said


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (deployment("numReplicas: 2, num_replicas: 3"), "is set there already"),
        (
            "x-a: &a {num_replicas: 3}\n" + deployment("numReplicas: 2, <<: *a"),
            "is set there already",
        ),
        (deployment("numReplicas: 2, num_replica: 3"), "another key is meant for the same"),
        (deployment("ray_actor_options: {num_pus: 1}"), "no one right name"),
        (deployment("min_ongoing_requests: 1"), "no one right name"),
        (deployment("health_check_period_ms: 100"), "no one right name"),
        (deployment("unused: {num_cpus: 1}"), "no one right name"),
        (deployment("max_batch_size: 1"), "no one right name"),
        (APP + "    num_replicas: 2\n", "not clear which deployment"),
        (deployment("min_replicas: 2"), "another error: Ray"),
        (deployment("num_replicas: 2, max_replicas: 3"), "another error: Ray"),
        (deployment("max_replicas: 2, autoscaling_config: null"), "is not a mapping"),
        (
            "x-a: &a {num_cpus: 1}\n" + deployment("num_gpus: 1, ray_actor_options: *a"),
            "shared anchor",
        ),
        ("x-a: &a {numReplicas: 1}\n" + deployment("<<: *a"), "shared anchor"),
        (block("resources:\n  a: 1\nray_actor_options: {}\n"), "written in braces"),
        (json.dumps({"spec": {"serveConfigV2": FAULTY}}), "quoted or folded"),
        (deployment("num_replicas: 0"), "only you can say"),
    ],
)
def test_what_needs_a_guess_is_left_with_the_reason(fix, text, why):
    code, after, said = fix(text)
    assert (code, after) == (1, text)
    assert why in said.partition("not fixed, as")[2]


def test_what_is_ignored_is_not_fixed(fix):
    assert fix(FAULTY, "--ignore", "misplaced-key")[:2] == (0, FAULTY)
    text = FAULTY.replace(": 6", ": 6  # serve-ext: ignore")
    assert fix(text)[:2] == (0, text)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_and_the_mode_are_kept(fix, link):
    Path("real.yaml").touch()
    Path("real.yaml").chmod(0o640)
    link("real.yaml", "serve.yaml")
    fix(FAULTY)
    assert (Path("real.yaml").read_text(), Path("real.yaml").stat().st_mode & 0o777) == (
        FIXED,
        0o640,
    )
    assert (os.path.samefile("real.yaml", "serve.yaml"), len(os.listdir())) == (True, 2)


def test_a_failed_write_loses_nothing(fix, mocker):
    mocker.patch("os.replace", side_effect=OSError(28, "No space left on device"))
    code, after, said = fix(FAULTY)
    assert (code, after, os.listdir()) == (2, FAULTY, ["serve.yaml"])
    assert "[unwritable] Cannot fix this: No space left" in said


def test_the_diff_is_a_patch_of_what_fix_would_do(fix, capsys):
    before = block("num_gpus: 1\nnumReplicas: 2\nmax_batch_size: 3").replace("\n", "\r\n").encode()
    after = fix(before)[1]
    Path("serve.yaml").write_bytes(before)
    assert main(["check", "--diff", "serve.yaml"]) == 1
    output = capsys.readouterr()
    assert Path("serve.yaml").read_bytes() == before
    assert re.findall(r"yaml:(\d):9: (\w+)", output.err) == [
        ("6", "would"), ("7", "would"), ("8", "error"), ("8", "not")
    ]  # fmt: skip
    subprocess.run(
        ["git", "apply", "-p0", "--whitespace=nowarn"], input=output.out.encode(), check=True
    )
    assert Path("serve.yaml").read_bytes() == after


# A setting's right place in a deployment, its value, and the wrong places that people put it in.
MISTAKES = [
    (
        "max_ongoing_requests",
        7,
        ["max_concurrent_queries", "autoscaling_config.max_ongoing_requests"],
    ),
    ("max_queued_requests", 9, ["maxQueuedRequests", "ray_actor_options.max_queued_requests"]),
    ("autoscaling_config.max_replicas", 4, ["max_replicas", "autoscaling_config.max_replica"]),
    (
        "autoscaling_config.upscale_delay_s",
        2.5,
        ["upscale_delay_s", "autoscaling_config.upscale_delay"],
    ),
    ("ray_actor_options.num_gpus", 1, ["num_gpus", "ray_actor_options.num-gpus"]),
    ("ray_actor_options.resources", {"a": 1, "b": 2}, ["resources"]),
    ("ray_actor_options.runtime_env.env_vars", {"A": "x: y\n# z\n"}, ["env_vars"]),
    ("user_config", {"a": [1, {"b": None}], "c": "é, #"}, ["autoscaling_config.user_config"]),
]


def put(data, path, value):
    *outer, key = path.split(".")
    for step in outer:
        data = data.setdefault(step, {})
    data[key] = copy.deepcopy(value)


def leaves(data, path=""):
    if isinstance(data, dict | list):
        pairs = data.items() if isinstance(data, dict) else enumerate(data)
        return {
            at: leaf for key, each in pairs for at, leaf in leaves(each, f"{path}.{key}").items()
        }
    return {path: data}


@pytest.mark.parametrize("seed", range(120))
def test_a_fix_changes_only_what_it_reports_and_ray_loads_the_outcome(fix, seed):
    chance, deployments, moves = random.Random(seed), [], {}
    for index in range(chance.randint(1, 3)):
        deployments.append(settings := {"name": f"Model{index}"})
        for right, value, wrong in chance.sample(MISTAKES, chance.randint(1, 6)):
            put(settings, place := chance.choice([right, *wrong]), value)
            moves[f"applications[0].deployments[{index}].{right}"] = index, place, right, value
    config = {"applications": [{"import_path": "a:b", "deployments": deployments}]}
    style = chance.choice([False, False, None, True])
    text = yaml.dump(
        config,
        default_flow_style=style,
        indent=chance.choice([2, 4]),
        sort_keys=seed % 2,
        allow_unicode=True,
    )
    if style is False:
        text = re.sub(r"(?m)(?<=: \d)$", lambda _: f"  # note {chance.random()}", text)
    is_wrapped = chance.random() < 0.5
    before = f"{SERVICE}  serveConfigV2: |\n{indented(text, 4)}" if is_wrapped else text

    _, after, said = fix(before)
    loaded = yaml.safe_load(after)
    loaded = yaml.safe_load(loaded["spec"]["serveConfigV2"]) if is_wrapped else loaded
    ServeDeploySchema(**copy.deepcopy(loaded))
    reported = re.findall(r": fixed: \w+ \S+ to (\S+): ", said)
    for index, place, right, value in map(moves.__getitem__, reported):
        *outer, key = place.split(".")
        del (deployments[index][outer[0]] if outer else deployments[index])[key]
        put(deployments[index], right, value)
    assert leaves(loaded) == leaves(config)
    assert sorted(re.findall("# note.*", after)) == sorted(re.findall("# note.*", before))
    if style is False and "braces" not in said:
        assert len(reported) == sum(place != right for _, place, right, _ in moves.values()), said
