"""What reaches a real server on this machine, and what is said of its answers."""

import asyncio
from itertools import cycle
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer

from serve_ext._load.request import HttpRequest
from serve_ext._load.sender import Answers, Sender


def sent(handler, *requests, **how):
    async def send():
        app, heard, answers = web.Application(), [], Answers()
        app.router.add_route("*", "/{path:.*}", handler)
        async with TestServer(app, host="127.0.0.1") as server:
            url, numbered = str(server.make_url("/app")), cycle(enumerate(requests))
            sender = Sender(url, lambda: numbered, lambda _, each: heard.append(each), **how)
            async with sender.sending(answers) as one:
                for number in range(len(requests)):
                    await one(number, 0)
        return heard, answers

    return asyncio.run(send())


def test_a_file_goes_as_a_body_or_in_a_form():
    async def echo(request):
        if request.content_type != "multipart/form-data":
            return web.json_response([request.path_qs, request.content_type, await request.text()])
        upload = (await request.post())["image"]
        return web.json_response(
            [upload.filename, upload.content_type, upload.file.read().decode()]
        )

    (file := Path("a.png")).write_text("dots")
    raw = HttpRequest("", file, (("content-type", "image/png"),), path="/a%20b?c=d")
    heard, _ = sent(echo, raw, raw._replace(field="image"))
    assert [each.content for each in heard] == [
        b'["/app/a%20b?c=d", "image/png", "dots"]',
        b'["a.png", "image/png", "dots"]',
    ]


def test_a_redirect_is_followed_only_within_the_app():
    async def redirect(request):
        if (to := request.query.get("to")) is None:
            return web.Response(text=request.path)
        raise web.HTTPTemporaryRedirect(str(request.url.origin()) + to)

    paths = "?to=/app/", "?to=/application"
    heard, _ = sent(redirect, *(HttpRequest("", b"", (), path=each) for each in paths))
    assert (heard[0].content, heard[1].status) == (b"/app/", 307)


def test_an_answer_that_may_echo_credentials_is_not_quoted():
    async def echo(request):
        return web.Response(status=422, text=request.headers["cookie"])

    request = HttpRequest("entry 1", b"", (("cookie", "s3cret"),))
    assert "s3cret" in sent(echo, request)[1].latest_error
    private = request._replace(is_private=True)
    assert sent(echo, private)[1].latest_error == "The request of entry 1 got status 422."
    assert sent(echo, private._replace(status=422))[1].failed_share == 0


def test_latency_may_end_with_the_first_chunk():
    async def stream(request):
        await (response := web.StreamResponse()).prepare(request)
        for chunk in b"a", b"b":
            await response.write(chunk)
            await asyncio.sleep(0.01)
        return response

    (answer,), answers = sent(stream, HttpRequest("", b"", ()), to_first_chunk=True)
    assert answer.content == b"ab"
    assert answers.latencies_s[0] == answer.first_chunk_at < answer.ended_at
