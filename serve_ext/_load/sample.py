"""The sample of requests that a command sends. It is checked whole, and then waits on disk."""

import argparse
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from serve_ext._load import folders, har, json_files
from serve_ext._load.request import Headers, HttpRequest
from serve_ext._load.target import Target
from serve_ext._terminal import CannotRun

# A request, with its place in the sample.
Numbered = tuple[int, HttpRequest]


class Sample:
    """Requests in a temporary file."""

    def __init__(self, requests: Iterable[HttpRequest], file: IO[bytes]) -> None:
        self._file, self.count = file, 0
        for request in requests:
            pickle.dump(tuple(request), file)
            self.count += 1

    def over_and_over(self) -> Iterator[Numbered]:
        """Each time from the first, so that runs are comparable."""
        while self.count:
            offset = 0
            for number in range(self.count):
                self._file.seek(offset)
                fields, offset = pickle.load(self._file), self._file.tell()
                yield number, HttpRequest(*fields)


@contextmanager
def read(
    arguments: argparse.Namespace, target: Target, say: Callable[[str], None]
) -> Iterator[Sample]:
    name, form, field = arguments.requests, arguments.requests_as, arguments.multipart
    headers, method = _headers(arguments.header), arguments.method
    if method and not har.TOKEN.fullmatch(method):
        raise CannotRun(f"--method is {method!r}. Use a word such as POST.")
    if form not in (None, "files") and (field or os.path.isdir(name)):
        raise CannotRun(f"A folder or --multipart sends files. Drop --requests-as {form}.")
    if form == "files" or field or os.path.isdir(name):
        requests = folders.requests(name, target.path, field)
    else:
        requests = json_files.requests(name, form, target, say)
    with tempfile.TemporaryFile() as file:
        try:
            sample = Sample((_with(each, method, headers) for each in requests), file)
        except OSError as error:
            raise CannotRun(
                f"Cannot read {error.filename or name}: {error.strerror}. "
                + ("Check the path." if error.filename else "Check that TMPDIR has room for it.")
            ) from None
        if not sample.count:
            raise CannotRun(f"{name} has no requests for the app. Give a sample that has some.")
        yield sample


def _headers(given: list[str]) -> Headers:
    headers = []
    for number, each in enumerate(given, 1):
        key, colon, value = each.partition(":")
        if not (colon and har.TOKEN.fullmatch(key) and har.FIELD_VALUE.fullmatch(value)):
            raise CannotRun(f"--header number {number} is malformed. Write it as 'Name: value'.")
        headers.append((key.lower(), value.strip()))
    return tuple(headers)


def _with(request: HttpRequest, method: str | None, headers: Headers) -> HttpRequest:
    """What the flags say takes the place of what the file says."""
    if not (method or headers):
        return request
    replaced = dict(headers)
    return request._replace(
        method=(method or request.method).upper(),
        headers=(*(pair for pair in request.headers if pair[0] not in replaced), *headers),
        is_private=request.is_private or bool(replaced.keys() - {"content-type", "accept"}),
    )
