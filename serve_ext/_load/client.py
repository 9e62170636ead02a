"""Sends one request to the app, and never anywhere else."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from serve_ext._load.request import HttpRequest
from serve_ext._terminal import CannotRun

_TIMEOUT_S = 120
_OF_OVERLOAD = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# FastAPI adds or drops a final slash with these.
_SAME_REQUEST_ELSEWHERE = (HTTPStatus.TEMPORARY_REDIRECT, HTTPStatus.PERMANENT_REDIRECT)
_MOST_REDIRECTS, _QUOTED_BYTES = 3, 200
_ALLOWED_IN_A_URL = "%/?:@!$&'()*+,;=[]"


class Answer(NamedTuple):
    """What one request got. The times are readings of the monotonic clock."""

    request: HttpRequest
    # 0 if no whole answer came. The content then names the error.
    status: int
    content: bytes
    first_chunk_at: float
    ended_at: float

    @property
    def is_rejection(self) -> bool:
        """Whether the app finds fault with the request itself."""
        is_4xx = HTTPStatus.BAD_REQUEST <= self.status < HTTPStatus.INTERNAL_SERVER_ERROR
        return is_4xx and self.status not in _OF_OVERLOAD

    @property
    def has_failed(self) -> bool:
        """A rejection that was recorded with the request is a part of the traffic."""
        is_as_recorded = self.is_rejection and self.status == self.request.status
        return not (0 < self.status < HTTPStatus.BAD_REQUEST or is_as_recorded)

    def __repr__(self) -> str:
        said = self.content[:_QUOTED_BYTES].decode(errors="replace").strip().rstrip(".")
        if not self.status:
            got = f"no answer: {said}"
        else:
            got = f"status {self.status}" + (f": {said}" if not self.request.is_private else "")
        return f"The request of {self.request.origin} got {got}."


class Client:
    """The connections of one run."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url, self._session = url, session

    async def send(self, request: HttpRequest) -> Answer:
        try:
            return await self._send(request)
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            now = time.monotonic()
            return Answer(request, 0, type(error).__name__.encode(), now, now)

    async def _send(self, request: HttpRequest) -> Answer:
        url = URL(self._url + quote(request.path, _ALLOWED_IN_A_URL), encoded=True)
        for _ in range(1 + _MOST_REDIRECTS):
            body, headers = _content(request)
            async with self._session.request(
                request.method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                first = await response.content.readany()
                first_chunk_at = time.monotonic()
                content = first + await response.content.read()
            if response.status not in _SAME_REQUEST_ELSEWHERE:
                break
            location = response.headers.get("location", "")
            if not f"{location}/".startswith((f"{self._url}/", f"{self._url}?")):
                break
            url = URL(location, encoded=True)
        return Answer(request, response.status, content, first_chunk_at, time.monotonic())


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Client]:
    """`url` ends with the app's route prefix, and has no final slash."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(_TIMEOUT_S),
    ) as session:
        yield Client(url, session)


def _content(request: HttpRequest) -> tuple[aiohttp.FormData | bytes | None, list[tuple[str, str]]]:
    body, headers = request.body, list(request.headers)
    if not isinstance(body, Path):
        return body or None, headers
    try:
        data = body.read_bytes()
    except OSError as error:
        raise CannotRun(f"Cannot read {body}: {error.strerror}. Leave it in place.") from None
    if not request.field:
        return data, headers
    form = aiohttp.FormData()
    kind = dict(headers)["content-type"]
    form.add_field(request.field, data, filename=body.name, content_type=kind)
    return form, [pair for pair in headers if pair[0] != "content-type"]
