"""Requests from a file of JSON: bodies on lines, bodies in an array, or a HAR recording."""

import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, TextIO

from serve_ext._load import har
from serve_ext._load.json_text import JsonText, Value
from serve_ext._load.request import HttpRequest
from serve_ext._load.target import Target
from serve_ext._terminal import CannotRun

_HEADERS = (("content-type", "application/json"),)
_ENDINGS_OF_LINES = (".jsonl", ".ndjson")


def requests(
    name: str, form: str | None, target: Target, say: Callable[[str], None]
) -> Iterator[HttpRequest]:
    """`form` is "lines", "array" or "har", or None if the content is to tell."""
    with ExitStack() as files:
        raw: IO[bytes] = files.enter_context(open(name, "rb"))
        if not raw.seekable():
            shutil.copyfileobj(raw, raw := files.enter_context(tempfile.TemporaryFile()))
            raw.seek(0)
        encoding = json.detect_encoding(raw.read(4))
        # A byte that is not valid is then found in its body, where its line is known.
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        try:
            form = form or _form_of(name, _from_the_start(name, file), say)
            text = _from_the_start(name, file)
            if form == "har":
                yield from har.requests(name, text, target, say)
                return
            for origin, value in _lines(text) if form == "lines" else _array(text):
                try:
                    yield HttpRequest(origin, value.text.encode(), _HEADERS, path=target.path)
                except UnicodeEncodeError as error:
                    line = value.line + value.text.count("\n", 0, error.start)
                    raise _not_valid(f"{name}, line {line}", encoding) from None
        except UnicodeError:
            raise _not_valid(name, encoding) from None


def _not_valid(where: str, encoding: str) -> CannotRun:
    encoding = encoding.removesuffix("-sig").upper()
    return CannotRun(f"{where}: this is not valid {encoding}. Save it as UTF-8.")


def _from_the_start(name: str, file: TextIO) -> JsonText:
    file.seek(0)
    return JsonText(name, file)


def _form_of(name: str, text: JsonText, say: Callable[[str], None]) -> str:
    if text.peek() != "[":
        return "har" if har.finds_entries(text) else "lines"
    first_line, count = text.line, 0
    for _ in text.items():
        text.value()
        count += 1
    is_one_line = text.line == first_line
    if text.peek():
        return "lines"
    if not is_one_line:
        return "array"
    if name.lower().endswith(_ENDINGS_OF_LINES):
        say(
            f"{name} is one array on one line, and is sent as one body. To send its {count} "
            "items as requests, pass --requests-as array."
        )
        return "lines"
    say(
        f"{name} is one array on one line, and its {count} items are sent as requests. To send "
        "it as one body, pass --requests-as lines."
    )
    return "array"


def _lines(text: JsonText) -> Iterator[tuple[str, Value]]:
    """A body may take several lines, as jq writes it, but no two share one."""
    ended_on = 0
    while text.peek():
        if text.line == ended_on:
            raise text.not_json("Extra data")
        value = text.value()
        ended_on = text.line
        yield f"line {value.line}", value


def _array(text: JsonText) -> Iterator[tuple[str, Value]]:
    for number, _ in enumerate(text.items(), 1):
        yield f"item {number}", text.value()
    if text.peek():
        raise text.not_json("Extra data after the array")
