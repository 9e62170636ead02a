"""The reading of a deployment's source. A deploy and the checker must give the same verdict."""

import json
import re
import runpy
from textwrap import dedent, indent

import pytest
from ray import serve
from ray.serve._private.build_app import build_app
from ray.serve.exceptions import RayServeException

import serve_ext
from serve_ext._cli import main

HEAD = """\
import asyncio, contextlib, datetime, functools, json, logging, time
from http import HTTPStatus
from time import perf_counter
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, WebSocket, status
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from ray import serve
import serve_ext

api = FastAPI()
logger, DEFAULT = logging.getLogger(__name__), "a constant"

class Batching:
    @serve.batch(max_batch_size=32)
    async def run(self, items):
        return self.model(items)

@serve.deployment
class Model(Batching): ...

@serve.deployment
class Other:
    async def __call__(self, item): ...
"""


def app(members, module="", callee=None, options=""):
    members = dedent(members)
    if not re.search(r"^(async )?def ", members, re.M):
        members = f"async def __call__(self, request):\n{indent(members, '    ')}"
    base, ingress = (
        "" if callee else "Batching",
        "@serve.ingress(api)\n" * ("@api" in members + module or "api." in module),
    )
    if callee and "__init__" not in members:
        members = f"def __init__(self, model):\n    self.model = model\n\n{members}"
    return (
        f"{HEAD}\n{dedent(module)}\n\n{options}\n@serve.deployment\n{ingress}class Tried({base}):\n"
        f"{indent(members, '    ')}\n\napp = Tried.bind({f'{callee}.bind()' if callee else ''})\n"
    )


STEPS = "@serve.batch(max_batch_size=32)\nasync def steps(self, items):\n    yield items\n\n"
PLAIN = {
    "a body and its parts": app(
        """
        body = await request.json()
        first, (second, *rest) = body["a"], body.get("b", DEFAULT)
        return {first: await self.run(body.text), "n": len(rest)}
        """
    ),
    "uploads": app(
        """
        form = await request.form()
        image = self.decode(await form["image"].read())
        height, width = image.shape[:2]
        return await self.run((image, await form["mask"].read())), height, width
        """
    ),
    "a list that becomes the argument": app(
        """
        rows = []
        for each in await request.json():
            rows.append(self.parse(each))
        return await serve_ext.map(self.run, rows)
        """
    ),
    "clocks": app(
        """
        a, b, c = perf_counter(), time.time() * 1000, datetime.datetime.now()
        label = await self.run(request)
        waited = perf_counter() - a
        return await self.run(label), waited
        """
    ),
    "logs and metrics": app(
        """
        print("got", request)
        logger.info("got %s", request)
        self.requests.labels("a").inc()
        self.in_flight.inc(); self.length.observe(len(request)); self.seen.add(1)
        label = await self.run(request)
        self.in_flight.dec()
        logger.info("done")
        return label
        """
    ),
    "an import": app(
        "import numpy as np\nkind = np.float32\nreturn await self.run(np.array(request, kind))"
    ),
    "a helper that validates": app(
        """
        def validate(self, text):
            if len(text) > self.longest:
                raise HTTPException(413)

        async def __call__(self, text):
            self.validate(text)
            assert text
            return await self.run(text)
        """
    ),
    "error statuses": app(
        """
        try:
            return await self.run(request)
        except KeyError:
            return JSONResponse("no", status.HTTP_404_NOT_FOUND)
        except OSError as error:
            if error.errno:
                raise
            self.errors += 1
            return JSONResponse("no", status_code=HTTPStatus.BAD_GATEWAY)
        """
    ),
    "a module's coroutine": app(
        "return await self.run(await read(request))",
        "async def read(request):\n    return json.loads(await request.body())",
    ),
    "an argument that a coroutine passes on": app(
        """
        async def label(self, image):
            return await self.run(image)

        async def __call__(self, request):
            image = self.decode(await request.body())
            return await self.label(image)
        """
    ),
    "a nested stream": app(
        STEPS
        + dedent(
            """
            async def __call__(self, request):
                prompt = await request.body()

                async def events():
                    async for token in self.steps(prompt):
                        yield f"data: {token}"

                return StreamingResponse(events())
            """
        )
    ),
    "a batch that raises again": app(
        """
        @serve.batch(max_batch_size=32)
        async def run(self, items):
            try:
                with self.lock:
                    return await asyncio.to_thread(self.model, items)
            except Exception:
                logger.exception("failed")
                raise
        """
    ),
    "what Serve calls itself": app(
        """
        async def check_health(self):
            await self.pool.ping()

        async def reconfigure(self, config):
            await asyncio.to_thread(self.load, config)
        """
    ),
    "stock middleware and a router": app(
        "@api.post('/')\nasync def route(self, text: str):\n    return await self.run(text)",
        "api.add_middleware(GZipMiddleware)\nmore = APIRouter()\n\n@more.get('/up')\n"
        "def up():\n    return 'yes'\n\napi.include_router(more)",
    ),
    "a call that is awaited later": app(
        "response = self.model.options(method_name='run').remote(request)\nreturn await response",
        callee="Model",
    ),
    **{
        f"gathered: {body}": app(
            f"""
            def __init__(self, model):
                self.model, self.embed = model, serve_ext.gathered(model.options().run)

            async def __call__(self, request):
                return await {body}
            """,
            callee="Model",
        )
        for body in (
            "self.embed(await request.json())",
            "self.embed.options(multiplexed_model_id='a')(request)",
            "serve_ext.gathered(self.model.run)(request)",
            "serve_ext.map(self.embed, await request.json())",
        )
    },
    "a handle's method": app(
        """
        def __init__(self, model):
            self.embed = model.run

        async def __call__(self, request):
            return await serve_ext.map(self.embed, await request.json())
        """,
        callee="Model",
    ),
}

# Each with the start of what is said, and a text on the line that is named.
KEPT = {
    **{
        f"gathered, and {said}": (
            app(
                f"""
                def __init__(self, model):
                    self.embed = serve_ext.gathered(model)

                async def __call__(self, request):
                    return {body}
                """,
                callee="Model",
            ),
            f"__call__ {said}",
            "return .*self.embed",
        )
        for body, said in (
            ("await self.embed(await self.embed(request))", "makes a second call"),
            ("self.embed(request)", "may not wait for its call"),
            ("[await self.embed(each) for each in request]", "waits for its call in a loop"),
        )
    },
    "a fallback": (
        app("try:\n    return await self.run(request)\nexcept Exception:\n    return 'neutral'"),
        "__call__ may give an ordinary answer when its batch fails",
        "except Exception:",
    ),
    "an error with status 200": (
        app(
            "try:\n    return await self.run(request)\nexcept Exception:\n"
            "    return JSONResponse('no')"
        ),
        "__call__ may give an ordinary answer",
        "except Exception:",
    ),
    "a block": (
        app("with self.pool:\n    return await self.run(request)"),
        "__call__ holds `self.pool` open across its batch",
        "with self.pool",
    ),
    "a local that is held only while the body is read": (
        app("cursor = self.pool.take()\nreturn cursor.find(await request.json())"),
        "__call__ holds `cursor` across reading the body",
        "cursor =",
    ),
    "a part of the argument's source": (
        app("inputs = self.tokenize(request)\nreturn await self.run(inputs['ids'])"),
        "__call__ holds `inputs`",
        "inputs =",
    ),
    "the argument of another branch": (
        app(
            "image = self.decode(request)\nif request:\n    return await self.run(image)\n"
            "return await self.run(0)"
        ),
        "__call__ holds `image`",
        "image =",
    ),
    "what the app shares": (
        app("pool = request.app.state.pool\nreturn await self.run(request)"),
        "__call__ holds `pool`",
        "pool =",
    ),
    "a cache": (
        app("if request not in self.cache:\n    self.cache[request] = await self.run(request)"),
        "__call__ uses `self.cache` before a wait and changes it afterwards",
        "self.cache.request",
    ),
    "a client's response": (
        app("return await self.run(await self.client.json())"),
        "__call__ waits for `self.client.json()`",
        "self.client",
    ),
    "a name that is found at run time": (
        app(
            "def swap(self):\n    self.run = self.other\n\n"
            "async def label(self, a):\n    return await self.run(a)"
        ),
        "label waits for `self.run(a)`",
        "self.run",
    ),
    "another stream": (
        app("return StreamingResponse(self.engine.generate(await self.run(request)))"),
        "__call__ waits for `self.engine.generate(",
        "self.engine",
    ),
    "state that grows in a stream": (
        app(
            STEPS + "async def tokens(self, a):\n    async for token in self.steps(a):\n"
            "        yield token\n        cache = self.grow(token)"
        ),
        "tokens holds `cache`",
        "cache =",
    ),
    "recursion": (
        app("async def again(self, a):\n    return await self.again(await self.run(a))"),
        "again calls itself",
        "self.again",
    ),
    "a list that hides errors": (
        app("return await serve_ext.map(self.run, request, return_exceptions=True)"),
        "__call__ may turn the error of a batch into results",
        "serve_ext.map",
    ),
    "a batch whose helper hides errors": (
        app(
            """
            def infer(self, items):
                with contextlib.suppress(RuntimeError):
                    return self.model(items)

            @serve.batch(max_batch_size=32)
            async def run(self, items):
                return await asyncio.to_thread(self.infer, items) or [None] * len(items)
            """
        ),
        "infer may turn the error of a batch into results",
        "suppress",
    ),
    "a model loader": (
        app("@serve.multiplexed\nasync def load(self, name):\n    return name"),
        "load has the decorator `serve.multiplexed`",
        "@serve.multiplexed",
    ),
    "a def that gives a coroutine": (
        app("def __call__(self, request):\n    return self.run(request)"),
        "__call__ is no `async def`, and calls `self.run`",
        "return self.run",
    ),
    "a WebSocket": (
        app("@api.websocket('/')\nasync def talk(self, socket: WebSocket): ..."),
        "",
        "(?i)websocket",
    ),
    "a middleware of its own": (
        app(
            "async def label(self): ...",
            "class Own:\n    def __init__(self, app): ...\n\napi.add_middleware(Own)",
        ),
        "it has the middleware `Own`",
        "Own|__init__",
    ),
    "a callee that does not batch": (
        app(
            "def __init__(self, other):\n    self.other = other\n\n"
            "@serve.batch(max_batch_size=32)\nasync def run(self, items): ...\n\n"
            "async def __call__(self, a):\n    return await self.run(await self.other.remote(a))",
            callee="Other",
        ),
        "__call__ waits for Other, which does not batch",
        "self.other.remote",
    ),
    "two calls": (
        app("return await self.model.run.remote(await self.model.run.remote(0))", callee="Model"),
        "__call__ makes a second call to another deployment",
        "remote",
    ),
    "a call that is left": (
        app("response = self.model.run.remote(0)\nif request:\n    await response", callee="Model"),
        "__call__ may not wait for its call",
        "remote",
    ),
    "a call from a def": (
        app("def predict(self, a):\n    return self.model.run.remote(a).result()", callee="Model"),
        "predict calls another deployment from a `def`",
        "remote",
    ),
}


@pytest.fixture
def judge(tmp_path, monkeypatch, capsys, said):
    """Gives the limit, what the deploy said of Tried, the checker's exit code, and its findings."""
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        (tmp_path / "app.py").write_text(source)
        capsys.readouterr()
        code = main(["check", "--strict", "--format=json", *flags, "app.py"])
        findings = json.loads(capsys.readouterr().out)
        built = build_app(runpy.run_path(str(tmp_path / "app.py"))["app"], name="app")
        lines = [line.removeprefix("serve_ext: ") for line in said if "Tried" in line]
        return built.deployments[-1].max_ongoing_requests, lines, code, findings

    return run


@pytest.mark.parametrize("source", PLAIN.values(), ids=PLAIN)
def test_an_ordinary_handler_is_plain(judge, source):
    limit, lines, _, findings = judge(source)
    assert (limit >= 64, findings) == (True, []), lines


@pytest.mark.parametrize(("source", "why", "at"), KEPT.values(), ids=KEPT)
def test_any_other_keeps_its_limit_and_is_told_why_on_its_line(judge, source, why, at):
    limit, (line,), code, (note,) = judge(source)
    assert (limit, code, note["code"], note["severity"]) == (5, 0, "limit-kept", "note")
    for message in line, note["message"]:
        assert message.startswith(f"Tried: {why}")
        assert re.search(
            r"(stop at 5 of 32|5 requests share a batch)\. If \d+ requests may do that at once",
            message,
        )
        assert re.search(at, source.splitlines()[int(re.search(r"app.py:(\d+)", message)[1]) - 1])
    assert f"(app.py:{note['line']})" in note["message"]


@pytest.mark.parametrize("name", ["a block", "a WebSocket", "two calls"])
def test_the_line_that_is_given_raises_it(judge, name, said):
    consent = re.search(r"set (@.*)\.$", judge(KEPT[name][0])[1][0])[1]
    source = KEPT[name][0].replace(
        "\n\n@serve.deployment\nclass Tried", f"\n{consent}\n@serve.deployment\nclass Tried"
    )
    source = source.replace(
        "\n\n@serve.deployment\n@serve.ingress", f"\n{consent}\n@serve.deployment\n@serve.ingress"
    )
    limit, _, _, findings = judge(source)
    assert (limit, findings) == (64, [])


def test_a_caller_in_a_def_is_told_to_set_the_limit_as_it_needs_threads(judge):
    assert judge(KEPT["a call from a def"][0])[1][0].endswith("set max_ongoing_requests=64.")


def test_on_conflict_error_fails_the_deploy_and_the_check(judge, tmp_path, capsys):
    strict = '@serve_ext.options(batching={"on_conflict": "error"})'
    with pytest.raises(RayServeException, match=r"holds `self\.pool` open"):
        judge(app("with self.pool:\n    return await self.run(request)", options=strict))
    assert main(["check", "app.py"]) == 1
    assert "Until then the deploy fails" in capsys.readouterr().out


def test_the_built_app_gets_the_same_note_on_the_same_line(judge, capsys):
    (note,) = judge(KEPT["a block"][0])[3]
    assert main(["check", "--strict", "--format=json", "app:app"]) == 0
    (built,) = json.loads(capsys.readouterr().out)
    assert [built[key] for key in ("line", "code", "message")] == [
        note["line"],
        "limit-kept",
        note["message"],
    ]


def test_the_checker_is_silent_about_what_lies_in_another_file(judge, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text(
        "from ray import serve\n\n@serve.batch(max_batch_size=32)\nasync def embed(items): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    limit, _, _, findings = judge(app("return await embed(request)", "from elsewhere import embed"))
    assert (limit, findings) == (128, [])


def test_a_function_without_source_is_not_plain(said):
    exec(app("return await self.run(request)"), names := {"__name__": "typed_in"})
    assert build_app(names["app"], name="app").deployments[0].max_ongoing_requests == 5
    assert "run has no source to read" in said[0]


def test_a_decorator_beneath_a_batch_is_read_too():
    def forgiving(function):
        async def inner(self, items):
            try:
                return await function(self, items)
            except Exception:
                return [None] * len(items)

        inner.__wrapped__ = function
        return inner

    class Model:
        @serve_ext.batch(max_batch_size=32, key_fn=bool)
        @forgiving
        async def __call__(self, items): ...

    assert (
        build_app(serve.deployment(Model).bind(), name="a").deployments[0].max_ongoing_requests == 5
    )
