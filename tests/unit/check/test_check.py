import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import yaml
from sarif_pydantic import Sarif

from serve_ext._check import tree
from serve_ext._cli import main
from testkit.cluster import program
from tests.unit.check.samples import APP, FAULTY, ON_CAPACITY, SERVICE, codes, deployment, indented


@pytest.mark.parametrize(
    ("text", "code", "says"),
    [
        (FAULTY, "misplaced-key", "belongs on the deployment"),
        (deployment("min_replicas: 2"), "misplaced-key", "under autoscaling_config"),
        (deployment("runtime_env: {}"), "misplaced-key", "under ray_actor_options"),
        (deployment("max_batch_size: 8"), "misplaced-key", "@serve.batch"),
        (deployment(f"{ON_CAPACITY}, autoscaling_config: null"), "invalid-option", "not autoscale"),
        (
            deployment(
                f"{ON_CAPACITY}, autoscaling_config: {{policy: {{policy_function: 'a:b'}}}}"
            ),
            "invalid-option",
            "policy of your own",
        ),
        (APP + "    runtime_env: {env_vars: {A: '${A}', B: 4}}\n", "invalid-value", "value of B"),
        (APP + "    runtime_env: {pip: [a], conda: {}}\n", "invalid-value", "at the same time"),
        (APP + "    runtime_env: {deployments: []}\n", "misplaced-key", "on the application"),
        (APP + "    runtime_env: {env_var: {}}\n", "unknown-key", "Did you mean env_vars?"),
        (
            deployment("ray_actor_options: {resources: {CPU: 1}}"),
            "invalid-value",
            "ray_actor_options",
        ),
        (
            deployment("ray_actor_options: {num_gpus: 1}, placement_group_bundles: [{CPU: 1}]"),
            "invalid-value",
            "first bundle",
        ),
        (
            "x-a: &a {max_replicas: 2}\n" + deployment("size: *a"),
            "unknown-key",
            "autoscaling_config?",
        ),
        (deployment("max_replica: 2"), "misplaced-key", "under autoscaling_config"),
        (
            deployment("num_replicas: 1") + "      - {name: Model, num_replicas: 2}\n",
            "duplicate-key",
            "listed twice",
        ),
        ("name: a\nhost: b\n" + APP, "misplaced-key", "host belongs under http_options"),
        ("cloud: a\nhost: b\n" + APP, "misplaced-key", "host belongs under http_options"),
        (SERVICE + "  serveConfigV2:\n" + indented(APP, 4), "invalid-value", "Write |"),
        (SERVICE + "  serveConfigV2: |\n" + indented(APP, 2), "invalid-value", "block is empty"),
        (SERVICE + "  serve_config_v2: |\n" + indented(APP, 4), "unknown-key", "is spelt"),
        (SERVICE + "  a: b\nserveConfigV2: |\n" + indented(APP, 4), "misplaced-key", "under spec"),
        (SERVICE + indented(APP, 2), "misplaced-key", "in the block"),
        (deployment("serve_ext: {}"), "misplaced-key", "request_router_kwargs"),
        (APP + "    port: 80\n", "misplaced-key", "belongs under http_options"),
        (deployment("maxConcurrentQueries: 9"), "removed-key", "Use max_ongoing_requests"),
        (deployment("route_prefix: /a"), "removed-key", "on the application"),
        ("import_path: module:app\n", "removed-key", "under applications"),
        (deployment("numReplicas: 2"), "unknown-key", "Did you mean num_replicas?"),
        (deployment("logging_config: {level: INFO}"), "unknown-key", "rejects it"),
        (deployment("num_replicas: 1, num_replicas: 2"), "duplicate-key", "the earlier 1"),
        (deployment("autoscaling_config: {min_replicas: 3}"), "invalid-value", "max_replicas (1)"),
        (
            deployment("autoscaling_config: {target_ongoing_requests: null}"),
            "invalid-value",
            "number",
        ),
        (deployment("num_replicas: 2, autoscaling_config: {}"), "invalid-value", "not allowed"),
        (deployment("max_ongoing_requests: 0"), "invalid-value", "greater than 0"),
        (deployment("placement_group_strategy: TIGHT"), "invalid-value", "TIGHT"),
        (deployment("user_config: {day: 2024-01-01}"), "invalid-value", "JSON"),
        (deployment("ray_actor_options: 3"), "invalid-value", "ray_actor_options"),
        (APP + "    route_prefix: api\n", "invalid-value", "route_prefix"),
        (APP + "    runtime_env: {working_dir: .}\n", "invalid-value", "remote URIs"),
        (APP + "  - {name: other, import_path: a:b}\n", "invalid-value", "route_prefix '/'"),
        (APP + "    deployments: [{num_replicas: 1}]\n", "invalid-value", "name is required"),
        (
            deployment(
                "request_router_config: {request_router_kwargs: {serve_ext: {deadline: 3}}}"
            ),
            "invalid-option",
            "Use a mapping",
        ),
        (
            deployment("max_ongoing_requests: 4, autoscaling_config: {target_ongoing_requests: 4}"),
            "target-above-limit",
            "still scales",
        ),
        (deployment("autoscaling_config: {metrics_interval_s: 30}"), "short-look-back", "(30.0)"),
    ],
)
def test_findings(check, text, code, says):
    exit_code, (finding,) = check(text)
    assert finding["code"] == code
    assert says in finding["message"]
    assert exit_code == (finding["severity"] == "error")
    assert check(text, "--strict")[0] == 1
    assert check(text, "--ignore", f"unreadable,{code}") == (0, [])


@pytest.mark.parametrize(
    "text",
    [
        deployment("user_config: {max_concurrent_queries: 1}"),
        deployment("ray_actor_options: {resources: {mine: 1}, runtime_env: {anything: 1}}"),
        deployment("num_replicas: ${N}, autoscaling_config: {max_replicas: '${M}'}"),
        deployment("autoscaling_config: {min_replicas: 9, max_replicas: ${M}}"),
        deployment("ray_actor_options: ${OPTIONS}"),
        deployment("num_replicas: ${{ vars.N }}, max_ongoing_requests: ${{ f('a: b', 2) || 5 }}"),
        deployment("num_replicas: '{{ replicas }}'"),
        deployment("autoscaling_config: {smoothing_factor: 2, target_ongoing_requests: 9}"),
        deployment("num_replicas: auto, autoscaling_config: {min_replicas: 3}"),
        deployment("autoscaling_config: null, user_config: {template: '{{ messages }}'}"),
        deployment("autoscaling_config: {policy: {policy_function: 'trap:f'}}"),
        deployment("request_router_config: {request_router_class: 'trap:Router'}"),
        deployment("deployment_actors: [{name: a, actor_class: 'trap:Actor'}]"),
        APP + "    autoscaling_policy: {policy_function: 'trap:f'}\n",
        APP + "    args: {llm_configs: [{deployment_config: {mine: 1}}]}\n",
        "shared: &shared {num_replicas: 2}\n" + deployment("<<: *shared, num_replicas: 3"),
        "name: a\nimage_uri: b\nworking_dir: .\n" + APP + "    runtime_env: {working_dir: .}\n",
        "cloud: b\nray_serve_config: {import_path: 'a:b', runtime_env: {working_dir: .}}\n",
        "applications:\n  - {name: not serve, buildpack: python}\n",
        "kind: RayService\nspec: {serveConfigV2: '${CONFIG}'}\n",
        "",
        "name: a\n" + APP,
        deployment("shared: &a {num_cpus: 1}, ray_actor_options: *a"),
        "logging_configs: &a {log_level: INFO}\n" + APP + "    logging_config: *a\n",
        deployment("num_replicas: $COUNT, max_ongoing_requests: $(LIMIT)"),
        deployment("placement_group_bundles: [{GPU: 1}]"),
        deployment("num_replicas: 1") + "      - {name: Model, max_ongoing_requests: 2}\n",
        APP + "    runtime_env: {pip: requirements.txt, env_vars: {PORT: $PORT}}\n",
        "chart:\n  enabled: true\n  resources: {}\n" + indented(APP, 2),
        "hooks:\n  - {import_path: 'a:b', stage: early}\n",
        "- {import_path: 'a:b', stage: early}\n",
        SERVICE + "  serveConfigV2: |\n" + indented(APP + "    args: {a: &x 1, b: &x 2}\n", 4),
    ],
)
def test_no_false_alarms_and_no_imports(check, text, monkeypatch):
    Path("trap.py").write_text("")
    monkeypatch.syspath_prepend(".")
    assert check(text, "--strict") == (0, [])
    assert "trap" not in sys.modules


LLM = """
applications:
  - import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - deployment_config:
            autoscaling_config: {min_replicas: 2, max_ongoing_requests: 6}
"""
PATCH = "- op: replace\n  path: /spec/serveConfigV2\n  value: |\n" + indented(FAULTY, 4)
WRAPPINGS = {
    "plain": FAULTY,
    "after wide characters": "# \U0001f600 \u2028#\n" + FAULTY,
    "rayservice": "kind: A\n---\nspec:\n  serveConfigV2: |- # note\n\n" + indented(FAULTY, 4),
    "helm values": "a:\n  - b:\n      serveConfigV2:\n" + indented(FAULTY, 8),
    "quoted": yaml.dump({"spec": {"serveConfigV2": FAULTY}}, width=60),
    "json": json.dumps({"note": "\U0001f600", "spec": {"serveConfigV2": FAULTY}}, indent="\t"),
    "plain json": json.dumps(yaml.safe_load(FAULTY)),
    "patch": PATCH,
    "kustomization": "patches:\n  - patch: |\n" + indented(PATCH, 6),
    "configmap": "kind: ConfigMap\ndata:\n  run.sh: 'echo: import_path: ['\n  a.yaml: |\n"
    + indented(FAULTY, 4),
    "anyscale": "name: a\ncompute_config: b\n" + FAULTY,
    "old anyscale": "name: a\nray_serve_config:\n" + indented(FAULTY, 2),
    "bare list": FAULTY.removeprefix("applications:\n"),
    "anchors": FAULTY.replace("config:", "config: &a")
    + "      - {name: B, autoscaling_config: {<<: *a}}",
    "llm": LLM,
}


@pytest.mark.parametrize("text", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_position_is_in_the_outer_file(check, text, encoding, newline):
    code, (finding,) = check(text.replace("\n", newline).encode(encoding))
    line = text.split("\n")[finding["line"] - 1]
    assert code == 1
    assert line[finding["column"] - 1 :].lstrip('"').startswith("max_ongoing_requests")
    assert list(finding) == ["file", "line", "column", "code", "severity", "message"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "code", "line"),
    [
        (APP + "{{- if .Values.more }}\n", "not-checkable", 4),
        (deployment("num_replicas: '{{ .Values.n }}'"), "not-checkable", 5),
        (deployment("num_replicas: {{ n }}"), "not-checkable", 5),
        ("spec:\n  serveConfig:\n    importPath: a.b\n", "not-checkable", 3),
        (APP + "\tbad: 1\n", "invalid-yaml", 4),
        (APP + "---\n", "invalid-yaml", 4),
        (APP + "    args: {a: &x 1, b: &x 2}\n", "invalid-yaml", 4),
        (APP + "    args: {a: !ENV A}\n", "invalid-yaml", 4),
        (APP + "    route_prefix: /a\t\n", "invalid-yaml", 4),
        ("spec:\n  serveConfigV2: |\n    a: 1\n    b: c: d\n", "invalid-yaml", 4),
        (APP + "    args: &a [*a]\n", "invalid-yaml", 4),
        (APP + "# \x00\n", "invalid-yaml", 4),
        (APP.encode() + b"# caf\xe9\n", "unreadable", 4),
        ("- " * 1_000_000, "too-large", 1),
        (BOMB, "too-large", 16),
        (b"#" * (8 * 2**20 + 1), "too-large", 1),
        (APP + "    args: {a: 2024-13-45}\n", "invalid-yaml", 1),
        (None, "unreadable", 1),
    ],
    ids=lambda value: str(value)[-20:] if not isinstance(value, bytes) else "bytes",
)
def test_what_cannot_be_checked_is_never_clean(check, content, code, line):
    exit_code, (finding,) = check(content)
    assert (exit_code, finding["code"], finding["line"]) == (2, code, line)


def test_too_many_values_are_refused(check, monkeypatch):
    monkeypatch.setattr(tree, "MAX_NODES", 100)
    assert codes(check(APP + "    args: {a: [" + "1, " * 100 + "]}")) == (2, ["too-large"])


def test_a_value_takes_little_memory(check):
    assert check(APP) == (0, [])
    tracemalloc.start()
    try:
        assert check(APP + "    args: {a: [" + "1,[]," * 15_000 + "]}") == (0, [])
        # Reading a file takes a buffer of the largest size for a moment.
        assert tracemalloc.get_traced_memory()[1] < 30_000 * 450
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("entry", ["torch: 2.1", "torch: '>=2.1.0'", "torch==2.1", "torch"])
def test_a_package_is_no_key_of_a_runtime_env(check, entry):
    exit_code, (finding,) = check(APP + f"    runtime_env: {{{entry}, a_plugin: {{b: 1}}}}")
    assert (exit_code, "in the list under pip" in finding["message"]) == (1, True)


def test_folders_skip_what_is_not_about_serve(check):
    Path("a/b").mkdir(parents=True)
    Path("a/b/serve.yml").write_text(FAULTY)
    Path("a/chart.yaml").write_text("name: {{ .Values.name }}")
    Path("a/service.yaml").write_text("serveConfigV2: {{ .Values.config }}")
    assert codes(check(None, path="a")) == (1, ["not-checkable", "misplaced-key"])
    assert check(None, "--skip-unrelated", path="a/chart.yaml") == (0, [])


@pytest.mark.parametrize(
    ("comment", "suppressed"),
    [
        ("ignore", True),
        ("ignore[unknown-key, misplaced-key]", True),
        ("ignore[unknown-key]", False),
    ],
)
def test_inline_suppression(check, comment, suppressed):
    inline = FAULTY.replace(": 6", f": 6  # serve-ext: {comment}")
    above = FAULTY.replace("          max_", f"          # serve-ext: {comment}\n          max_")
    for text in (inline, above, "serveConfigV2: |\n" + indented(inline, 2)):
        assert check(text)[0] == (0 if suppressed else 1)


def test_users_text_stays_text(tmp_path, capsys):
    path = tmp_path / "a,b\n::error::.yaml"
    path.write_text(deployment(r'"\e[31m\n::error::100%": 1'))
    main(["check", str(path)])
    text = capsys.readouterr().out
    assert ("\x1b" in text, len(text.splitlines())) == (False, 3)
    main(["check", "--format", "github", str(path)])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("::error file=")
    assert "a%2Cb%0A%3A%3Aerror%3A%3A.yaml,line=5,col=23,title=unknown-key::" in line
    assert "100%25" in line


def test_a_named_file_without_a_config_gets_a_note(tmp_path, capsys):
    for name in ("a.yaml", "b.py"):
        (tmp_path / name).write_text("a: 1")
        for flags, is_noted in ([], True), (["--skip-unrelated"], False):
            assert main(["check", *flags, str(tmp_path / name)]) == 0
            assert (f"{name}: no Serve config was found" in capsys.readouterr().err) == is_noted


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["check", "."]])
def test_ray_is_not_imported_until_a_config_is_met(tmp_path, arguments):
    (tmp_path / "a.yaml").write_text("import_path_style: short")
    (tmp_path / "b.py").write_text("import http.server\nserve = http.server.test")
    command = [sys.executable, "-X", "importtime", program("serve-ext"), *arguments]
    process = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert ("argparse" in imported, {"ray", "asyncio"} & imported) == (True, set())


def test_sarif(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a b.yaml").write_text(deployment("'[{0}]': 1"))
    assert main(["check", "--format", "sarif", "a b.yaml"]) == 1
    (run,) = Sarif.model_validate_json(capsys.readouterr().out).runs
    (result,) = run.results
    assert result.rule_id == "unknown-key" in {rule.id for rule in run.tool.driver.rules}
    assert result.message.text.startswith(r"'\[{{0}}\]' is not a key")
    place = result.locations[0].physical_location
    assert (place.artifact_location.uri, place.region.start_line) == ("a%20b.yaml", 5)


def test_the_pre_commit_hooks_command_reads_standard_input():
    hooks = Path(__file__).parents[3] / ".pre-commit-hooks.yaml"
    name, *arguments = yaml.safe_load(hooks.read_text())[0]["entry"].split()
    process = subprocess.run(
        [program(name), *arguments, "-"], input=FAULTY, text=True, capture_output=True
    )
    assert process.returncode == 1
    assert process.stdout.startswith("<stdin>:7:11: error [misplaced-key]")
    assert process.stdout.endswith(f"  | {' ' * 10}max_ongoing_requests: 6\n  | {' ' * 10}^\n")


MODULE = """\
from ray import serve
print("noise")

@serve.deployment(autoscaling_config={"max_ongoing_requests": 6, "target_ongoing_requests": 3})
class Model:
    @serve.batch(max_batch_size=32)
    async def __call__(self, items):
        return items

app = Model.bind()
"""


def test_a_python_app_is_judged_as_it_will_run(check):
    Path("module.py").write_text(MODULE)
    stock = check(None, path="module:app")
    assert codes(stock) == (1, ["batch-above-limit", "misplaced-key"])
    assert {(each["file"], each["line"]) for each in stock[1]} == {("module.py", 5)}
    Path("module.py").write_text(MODULE + "import serve_ext\n")
    assert codes(check(None, path="module:app")) == (1, ["misplaced-key"])


def test_import_checks_the_merged_settings(check):
    Path("module.py").write_text(
        MODULE.replace('"max_ongoing_requests": 6, ', "") + "import serve_ext"
    )
    config = deployment("max_ongoing_requests: 3") + "      - name: Modle\n"
    assert check(config) == (0, [])
    found = codes(check(config, "--import"))
    assert found == (1, ["batch-above-limit", "target-above-limit", "invalid-value"])


def test_import_sees_a_count_that_is_not_in_force(check):
    Path("module.py").write_text(MODULE.replace('"max_ongoing_requests": 6, ', ""))
    config = deployment("num_replicas: 2, max_ongoing_requests: 64")
    assert codes(check(config, "--import")) == (1, ["ignored-replicas"])


def test_kuberay_needs_the_key_applications(check):
    bare = "- {name: a, import_path: 'a:app'}\n"
    assert check(bare) == (0, [])
    code, (finding,) = check(SERVICE + "  serveConfigV2: |\n" + indented(bare, 4))
    assert (code, finding["line"]) == (1, 4)
    assert "under the key applications" in finding["message"]


def test_an_app_that_cannot_be_built(check):
    code, (finding,) = check(None, path="missing:app")
    assert (code, finding["code"]) == (2, "build-failed")
    assert "No module named 'missing'" in finding["message"]
