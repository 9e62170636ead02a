"""A file's text, or a config embedded in it as a string, and the way back to the file's lines."""

import json
import re
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

from serve_ext._check.tree import Node
from serve_ext._core.finding import Finding

# A syntax tree of Python takes far more memory than one of YAML.
MAX_BYTES, MAX_PYTHON_BYTES = 8 * 2**20, 2**20
_SNIPPET_WIDTH = 120
_IGNORE = re.compile(r"#\s*serve-ext:\s*ignore(?:\[([^\]]*)\])?(?![\w\[-])")
_WORD = re.compile(r"[A-Za-z_][\w.-]*")
# In a quoted string, the "n" of an escaped line break is no part of the next word.
_WORD_OR_ESCAPE = re.compile(r"\\[nrt]|" + _WORD.pattern)


def text_of(data: bytes, errors: str = "strict") -> str:
    """YAML and JSON allow the same encodings, and tell them apart in the same way."""
    return data.decode(json.detect_encoding(data), errors)


def unreadable(name: str, error: OSError) -> Finding:
    message = f"Cannot read this: {error.strerror}. Check the path and its permissions."
    return Finding("unreadable", message, file=name)


def too_large(name: str, most_bytes: int = MAX_BYTES) -> Finding:
    return Finding("too-large", f"The file is over {most_bytes >> 20} MiB. Split it.", file=name)


class Edit(NamedTuple):
    """Text to put in place of a span."""

    start: int
    end: int
    new: str


class Source:
    """A file's text, which can turn an offset into a line and a column."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def place(self, offset: int) -> tuple[int, int]:
        """Line and column, from 0."""
        line = bisect_right(self.starts, offset) - 1
        return line, offset - self.starts[line]

    def located(self, finding: Finding) -> Finding | None:
        """The finding with its file, line and column. None if a comment suppresses it."""
        if self.suppresses(finding.offset, finding.code):
            return None
        line, column = self.place(finding.offset)
        start = max(0, column + 1 - _SNIPPET_WIDTH * 2 // 3)
        return finding._replace(
            file=self.name,
            line=line + 1,
            column=column + 1,
            snippet=self.lines[line][start : start + _SNIPPET_WIDTH],
            caret=column - start,
        )

    def in_file(self, edits: list[Edit]) -> list[Edit] | None:
        """The same edits to the file's text. None if this text is not written there as it is."""
        return edits

    @cached_property
    def _has_suppressions(self) -> bool:
        return bool(_IGNORE.search(self.text))

    def suppresses(self, offset: int, code: str) -> bool:
        if not self._has_suppressions:
            return False
        line = self.place(offset)[0]
        above = self.lines[line - 1].strip() if line else ""
        for match in filter(None, (_IGNORE.search(self.lines[line]), _IGNORE.match(above))):
            if match[1] is None or code in match[1].replace(",", " ").split():
                return True
        return False


class Embedded(Source):
    """A config that stands as a string inside another text."""

    def __init__(self, outer: Source, scalar: Node) -> None:
        super().__init__(outer.name, scalar.text or "")
        self._outer = outer
        self._scalar = scalar

    def located(self, finding: Finding) -> Finding | None:
        if self.suppresses(finding.offset, finding.code):
            return None
        return self._outer.located(finding._replace(offset=self._outer_offset(finding.offset)))

    def in_file(self, edits: list[Edit]) -> list[Edit] | None:
        if self._scalar.style != "|" or self._scalar.is_shared:
            return None
        outer, first = self._outer, self._outer.place(self._scalar.offset)[0] + 1
        line = next(number for number, text in enumerate(self.lines) if text)
        indent = " " * (len(outer.lines[first + line]) - len(self.lines[line]))

        def moved(offset: int) -> int:
            line, column = self.place(offset)
            written = outer.lines[first + line]
            # From the end, as a blank line need not have the indent.
            return outer.starts[first + line] + len(written) - len(self.lines[line]) + column

        return outer.in_file(
            [
                Edit(moved(a), moved(b), re.sub(r"\n(?=.)", f"\n{indent}", new))
                for a, b, new in edits
            ]
        )

    def _outer_offset(self, offset: int) -> int:
        outer, scalar = self._outer, self._scalar
        if scalar.style == "|":
            line, column = self.place(min(offset, len(self.text.rstrip())))
            outer_line = min(outer.place(scalar.offset)[0] + 1 + line, len(outer.lines) - 1)
            indent = max(0, len(outer.lines[outer_line]) - len(self.lines[line]))
            return outer.starts[outer_line] + indent + column
        # Folding and escapes move everything, so pair each word with its twin in the file.
        word = _WORD.search(self.text, offset)
        return self._twins.get(word.start(), scalar.offset) if word else scalar.offset

    @cached_property
    def _twins(self) -> dict[int, int]:
        span = self._scalar.offset, self._scalar.opening_end
        places: dict[str, list[int]] = {}
        for match in reversed(list(_WORD_OR_ESCAPE.finditer(self._outer.text, *span))):
            places.setdefault(match[0], []).append(match.start())
        return {
            match.start(): places[match[0]].pop()
            for match in _WORD_OR_ESCAPE.finditer(self.text)
            if places.get(match[0])
        }
