"""Walks through JSON text of any length, and holds one value at a time.

The standard library's decoder does the parsing. Streaming parsers give values, but a body must be
sent as it was written, and a fault must be named by its line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from serve_ext._load.request import MOST_BYTES
from serve_ext._terminal import CannotRun

_CHUNK = 2**20
# The longest token that can be cut off by the end of the buffer, and seem wrong or whole.
_TOKEN = len("-Infinity") + len("\\u0000")
# Files that were joined may have a byte order mark inside.
_SPACE = re.compile(r"[\s\ufeff]*")


class Value(NamedTuple):
    """A JSON value, parsed and as it was written."""

    parsed: Any
    text: str
    line: int


class JsonText:
    """A place in a file, which only moves forward."""

    def __init__(self, name: str, file: TextIO) -> None:
        self.line = 1
        self._name, self._file, self._decode = name, file, json.JSONDecoder().raw_decode
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The next character that is not space. It is empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Value:
        self.peek()
        while True:
            try:
                parsed, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut_off = self._is_near_the_end(error.pos) or "Unterminated" in error.msg
                if is_cut_off and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.not_json(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError):
                raise self.not_json("It is nested too deeply, or a number is too long") from None
            if not (self._is_near_the_end(end) and self._read_more()):
                value = Value(parsed, self._text[self._at : end], self.line)
                self._move_to(end)
                return value

    def items(self) -> Iterator[None]:
        """Stops before each item of the array that comes next. The caller reads that item."""
        return self._within("[", "]")

    def members(self) -> Iterator[Any]:
        """Gives each name in the object that comes next. The caller reads that member's value."""
        for _ in self._within("{", "}"):
            name = self.value().parsed
            self._take(":")
            yield name

    def not_json(self, why: str) -> CannotRun:
        return CannotRun(
            f"{self._name}, line {self.line}: this is not JSON ({why}). Give JSON lines, a JSON "
            "array or a HAR file, or send files as they are with --requests-as files."
        )

    def _within(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._take(",")
                yield
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self.not_json(f"Expecting {character!r}")
        self._at += 1

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _is_near_the_end(self, at: int) -> bool:
        return at > len(self._text) - _TOKEN

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MOST_BYTES:
            raise CannotRun(
                f"{self._name}, line {self.line}: this value is over {MOST_BYTES >> 20} MiB. "
                "Leave it out."
            )
        if more := self._file.read(max(_CHUNK, min(held, MOST_BYTES - held))):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
