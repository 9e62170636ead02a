"""Python files, which are read and never run."""

from pathlib import Path

import pytest

from tests.unit.check.samples import APP, ON_CAPACITY, codes, deployment

HEAD = "from ray import serve\nraise SystemExit('never run')\n"
BODY = (
    "class Model:\n    @serve.batch(max_batch_size=32)\n    async def __call__(self, items): ...\n"
)


def model(settings="", more="app = Model.bind()\n"):
    return f"{HEAD}@serve.deployment({settings})\n{BODY}{more}"


def with_a_member(line):
    return f"{HEAD}{BODY}@serve.deployment\nclass Outer:\n    def __init__(self):\n        {line}\n"


def plain(more):
    return f"{HEAD}import serve_ext\n@serve.deployment\nclass Model: ...\n{more}\n"


@pytest.mark.parametrize(
    ("text", "code", "at"),
    [
        (plain("Model.options(max_concurrent_queries=1)"), "removed-key", "max_conc"),
        (plain("é = Model.options(name='é').options(version='1')"), "removed-key", "version"),
        (plain("serve.deployment(print, num_replica=1)"), "unknown-key", "num_replica"),
        (plain("Model.options(max_batch_size=1)"), "misplaced-key", "max_batch_size"),
        (plain("Model.options(ray_actor_options=dict(num_gpu=1))"), "unknown-key", "num_gpu"),
        (
            plain(
                "A = {'max_ongoing_requests': f()}\nB = {'autoscaling_config': {**A}}\n"
                "Model.options(**B)"
            ),
            "misplaced-key",
            "'max_ongoing",
        ),
        (
            "from ray.serve.config import AutoscalingConfig as Scaling\nScaling(max_replica=2)",
            "unknown-key",
            "max_replica",
        ),
        (
            "import ray.serve as rs\n@rs.batch(batch_size=2)\nasync def f(): ...",
            "unknown-key",
            "batch_size",
        ),
        (plain("serve_ext.batch(sizes=[])"), "invalid-value", "sizes"),
        (plain("serve_ext.batch(max_batch_size=4, sizes=[1, 8])"), "invalid-value", "sizes"),
        (
            "import serve_ext\n"
            + model("max_ongoing_requests=12").replace(
                "serve.batch(max_batch_size=32)", "serve_ext.batch(sizes=[1, 32])"
            ),
            "batch-above-limit",
            "max_ongoing",
        ),
        ("import ray\nray.serve.batch(length_fn=len)", "misplaced-key", "length_fn"),
        (
            "from serve_ext import batch\nbatch(max_ongoing_requests=1)",
            "misplaced-key",
            "max_ongoing",
        ),
        (
            plain("serve_ext.options(deadline={'max_s': 0, 'adaptive': f()})"),
            "invalid-option",
            "'max_s",
        ),
        (plain("serve_ext.options(dedline=f())"), "invalid-option", "dedline"),
        (
            plain(
                "Model.options(request_router_config="
                "{'request_router_kwargs': {'serve_ext': {'a': 1}}})"
            ),
            "invalid-option",
            "'a'",
        ),
        (model(), "batch-above-limit", "max_batch_size"),
        (plain("Model.options(num_replicas=2, autoscaling_config={})"), "invalid-value", "num_r"),
        (
            plain(
                "Model.options(autoscaling_config=serve.config.AutoscalingConfig(), num_replicas=2)"
            ),
            "invalid-value",
            "num_replicas",
        ),
        (plain("Model.options(max_ongoing_requests=0)"), "invalid-value", "max_ongoing"),
        (plain("serve.batch(batch_wait_timeout_s=-1)"), "invalid-value", "batch_wait"),
        (
            plain("Model.options(ray_actor_options={'runtime_env': {'torch': '2.1.0'}})"),
            "unknown-key",
            "'torch",
        ),
        (plain("Model.options(user_config={'a': f()}).bind()"), "invalid-value", "user_config"),
        (HEAD + "@serve.deployment(user_config=1)\ndef f(): ...", "invalid-value", "user_config"),
        (model("max_ongoing_requests=64").replace("async ", ""), "invalid-value", "serve.batch"),
        (with_a_member("self.encoder = Model()"), "batch-above-limit", "max_batch_size"),
        (
            with_a_member("return shared") + "shared = Model()",
            "batch-above-limit",
            "max_batch_size",
        ),
        (
            model("max_ongoing_requests=2 * N", "N = 4\nimport serve_ext"),
            "batch-above-limit",
            "max_ongoing",
        ),
        (
            model("max_ongoing_requests=64", "Model.options(max_ongoing_requests=8).bind()"),
            "batch-above-limit",
            "max_ongoing_requests=8",
        ),
        (
            model(
                "max_ongoing_requests=64", "@serve.deployment\nclass A: ...\nA.bind([Model.bind()])"
            ),
            "batch-above-limit",
            "class A",
        ),
        (model("max_ongoing_requests=64, num_replicas='auto'"), "default-target", "num_replicas"),
    ],
)
def test_findings_and_their_place(check, text, code, at):
    exit_code, (finding,) = check(text, path="app.py")
    assert (finding["code"], exit_code) == (code, finding["severity"] == "error")
    assert text.split("\n")[finding["line"] - 1][finding["column"] - 1 :].startswith(at)
    assert check("\ufeff" + text.replace("\n", "\r\n"), path="app.py") == (exit_code, [finding])


@pytest.mark.parametrize(
    "text",
    [
        model(more="import serve_ext\napp = Model.bind()"),
        model("max_ongoing_requests=limit()"),
        model("**settings()"),
        with_a_member("pass"),
        plain("Model.options(num_replicas='auto', autoscaling_config={'max_replicas': 2})"),
        plain("Model.options(num_replicas=2, autoscaling_config=f())"),
        plain("Model.options(user_config=f()).bind()"),
        plain("Model.options(user_config=1).bind()").replace("Model: ...", "Model(Base): ..."),
        plain("Model.options(user_config=1).bind()").replace("\nclass", "\n@mine\nclass"),
        plain("Model.options(user_config=1).bind()").replace(": ...", ":\n def reconfigure(): ..."),
        plain("@serve.batch\n@to_async\ndef f(): ...\n@serve_ext.batch\ndef g(): ..."),
        model("max_ongoing_requests=N", "N = 1\nN = 64"),
        model("**A", "A = {'max_ongoing_requests': 1, 'typo': 1}\nA.clear()"),
        model("**{'max_ongoing_requests': 1, **more}"),
        model(more="app = Model.options(max_ongoing_requests=64).bind()"),
        model(more="Model.options(max_ongoing_requests=64)"),
        model(more="Model.func_or_class.__call__.set_max_batch_size(2)"),
        model().replace("=32", "=32, batch_size_fn=sum"),
        model("typo=1  # serve-ext: ignore\n, max_ongoing_requests=32"),
        model("typo=1").replace("from ray", "from other"),
        plain("def f(serve): return serve.deployment(typo=1)"),
        plain("handle.options(stream=True)\nModel.bind().options(stream=True)"),
        plain("Model.options(user_config={'numReplicas': 1}, ray_actor_options={f(): 1})"),
        plain("A = B\nB = A\nModel.options(**A)\nC = [C]\nModel.bind(C)"),
    ],
)
def test_it_is_silent_on_what_cannot_be_known(check, text):
    assert check(text, "--strict", path="app.py") == (0, [])


def test_a_folders_python_cannot_fail_the_run_unless_asked(check):
    Path("a").mkdir()
    Path("a/app.py").write_text(plain("Model.options(typo=1)"))
    Path("a/old.py").write_text("from ray import serve\nprint 'old'")
    exit_code, findings = check(None, "--strict", path="a")
    assert (exit_code, [each["severity"] for each in findings]) == (0, ["warning"] * 2)
    assert codes(check(None, "--python", path="a")) == (1, ["unknown-key", "invalid-python"])
    assert codes(check(None, path="a/old.py")) == (2, ["invalid-python"])


def test_deployments_are_followed_across_files(check):
    Path("src/shop").mkdir(parents=True)
    Path("src/shop/__init__.py").write_text("")
    Path("src/shop/models.py").write_text(model(more=""))
    assert codes(check(None, "--python", path="src")) == (0, ["batch-above-limit"])
    Path("src/shop/plugin.py").write_text("import serve_ext")
    Path("src/shop/main.py").write_text(
        "from . import plugin\nfrom .models import Model\napp = Model.options(typo=1).bind()"
    )
    assert codes(check(None, "--python", path="src")) == (1, ["unknown-key"])


@pytest.mark.parametrize(
    "ending", ["app = Model.bind('a')\n", "def app(args):\n  return Model.bind()"]
)
def test_a_config_and_its_code_are_checked_together(check, ending):
    Path("src").mkdir()
    Path("src/module.py").write_text(model(more=ending))

    def together(text):
        return codes(check(text, "--app-dir", "src"))

    assert check(APP) == (0, [])
    assert together(APP) == (0, ["batch-above-limit"])
    assert together(deployment("max_ongoing_requests: 64")) == (0, [])
    assert together(deployment("max_ongoing_requests: $LIMIT")) == (0, [])
    assert check(None, "--app-dir", "src", "--python", "--strict", path=".") == (0, [])
    misnamed = deployment("max_ongoing_requests: 64") + "      - name: Modle\n"
    _, (finding,) = check(misnamed, "--app-dir", "src")
    assert (finding["line"], finding["severity"]) == (6, "error")
    assert "Use one of: Model." in finding["message"]
    assert check(None, "--app-dir", "src", path=".")[0] == 0

    Path("src/module.py").write_text(model(more="app = Model.bind(make_another())"))
    assert together(misnamed) == (0, [])


@pytest.mark.parametrize(
    ("first", "decorator"),
    [("app = FastAPI()", "@serve.ingress(app)\n"), ("app = Other.bind()", "")],
)
def test_a_config_gets_what_a_name_was_bound_to_last(check, first, decorator):
    other = f"@serve.deployment\nclass Other: ...\n{first}\n"
    model = f"@serve.deployment(max_ongoing_requests=64)\n{decorator}{BODY}app = Model.bind()"
    Path("module.py").write_text(HEAD + other + model)
    assert check(deployment("max_ongoing_requests: 64"), "--app-dir", ".") == (0, [])
    starved = check(deployment("max_ongoing_requests: 4"), "--app-dir", ".")
    assert codes(starved) == (0, ["batch-above-limit"])


def with_setter(method, value, settings="max_ongoing_requests=8"):
    setter = f"    def {method}(self, n):\n        self.__call__.set_max_batch_size({value})\n"
    return model(settings, f"{setter}app = Model.bind()\n")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (with_setter("resize", "n"), 32),
        (with_setter("resize", 4), 32),
        (with_setter("resize", "n") + "handle.resize.remote(4)", None),
        (with_setter("reconfigure", "n"), 32),
        (with_setter("reconfigure", "n", "max_ongoing_requests=8, user_config=4"), None),
        (with_setter("__init__", "n"), None),
        (with_setter("__init__", 4), None),
        (with_setter("__init__", 16), 16),
        (with_setter("resize", 4) + "handle.resize.remote(4)", 32),
    ],
    ids=range(9),
)
def test_a_setter_counts_only_if_it_runs(check, text, size):
    sizes = [
        each["message"].split("below the ")[1].split()[0] for each in check(text, path="a.py")[1]
    ]
    assert sizes == ([str(size)] if size else [])


@pytest.mark.parametrize(
    "call", ["serve_ext.map(self.__call__, items)", "gather(*[self.__call__(x) for x in items])"]
)
def test_a_low_limit_fills_the_batches_of_lists(check, call):
    more = f"    async def many(self, items):\n        return await {call}\nimport serve_ext\n"
    assert check(model("max_ongoing_requests=2", more), "--strict", path="a.py") == (0, [])


def test_the_advised_target_goes_with_the_advised_limit(check):
    said = " ".join(each["message"] for each in check(model("num_replicas='auto'"), path="a.py")[1])
    assert "max_ongoing_requests=64" in said
    assert "target_ongoing_requests to about 32" in said


FUNCTIONS = (
    "request_router_config: {request_router_kwargs: {serve_ext: {batching: {functions: %s}}}}"
)
SCALED = "autoscaling_config={'target_ongoing_requests': 3}"


@pytest.mark.parametrize(
    ("settings", "config", "code", "at"),
    [
        (SCALED, deployment("num_replicas: 2"), "ignored-replicas", "num_replicas"),
        (SCALED, deployment("num_replicas: 2, autoscaling_config: null"), None, None),
        ("", deployment("user_config: {a: 1}"), "invalid-value", "user_config"),
        ("", APP.replace(":app", ":Model"), "invalid-value", "module:Model"),
        ("num_replicas=2", deployment(ON_CAPACITY), "invalid-option", "serve_ext"),
        ("", deployment(FUNCTIONS % "{embed: {max_batch_size: 4}}"), "invalid-option", "serve_ext"),
        (
            "max_ongoing_requests=8",
            deployment(FUNCTIONS % "{__call__: {max_batch_size: 4}}"),
            None,
            None,
        ),
        (
            "max_ongoing_requests=64",
            deployment(FUNCTIONS % "{__call__: {max_batch_size: 99}}"),
            "batch-above-limit",
            "serve_ext",
        ),
    ],
    ids=range(8),
)
def test_what_yaml_causes_is_shown_in_the_yaml(check, settings, config, code, at):
    Path("module.py").write_text(model(settings) + "import serve_ext")
    findings = check(config, "--app-dir", ".")[1]
    assert [(each["file"], each["code"]) for each in findings] == [("serve.yaml", code)] * bool(
        code
    )
    for each in findings:
        assert config.split("\n")[each["line"] - 1][each["column"] - 1 :].startswith(at)
