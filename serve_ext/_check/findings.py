"""A finding, its codes, and the three ways to print a list of them."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

from serve_ext._terminal import printable

# Users name these codes in their files and scripts. Add to them, but never rename one.
SEVERITIES = {
    "misplaced-key": "error",
    "removed-key": "error",
    "unknown-key": "error",
    "duplicate-key": "error",
    "invalid-value": "error",
    "invalid-option": "error",
    "target-above-limit": "warning",
    "short-look-back": "warning",
    "batch-above-limit": "warning",
    "default-target": "warning",
    "unreadable": "error",
    "invalid-yaml": "error",
    "too-large": "error",
    "not-checkable": "warning",
    "build-failed": "error",
}
# These mean that something was not checked.
INCOMPLETE = {"unreadable", "invalid-yaml", "too-large", "not-checkable", "build-failed"}

_SNIPPET_WIDTH = 120


class Finding(NamedTuple):
    file: str
    line: int
    column: int
    code: str
    severity: str
    message: str
    snippet: str = ""
    # Where in the snippet the column is.
    caret: int = 0


def finding(file: str, code: str, message: str, line: int = 1, column: int = 1) -> Finding:
    return Finding(file, line, column, code, SEVERITIES[code], message)


def with_snippet(found: Finding, source_line: str) -> Finding:
    start = max(0, found.column - _SNIPPET_WIDTH * 2 // 3)
    snippet = source_line[start : start + _SNIPPET_WIDTH]
    return found._replace(snippet=snippet, caret=found.column - 1 - start)


def _as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for each in findings:
        where = f"{each.file}:{each.line}:{each.column}"
        lines.append(f"{where}: {each.severity} [{each.code}] {each.message}")
        if snippet := each.snippet.replace("\t", " "):
            indent = " " * len(printable(snippet[: each.caret]))
            lines += [f"  | {snippet}", f"  | {indent}^"]
    return "".join(f"{printable(line)}\n" for line in lines)


def _as_json(findings: Sequence[Finding]) -> str:
    fields = ("file", "line", "column", "code", "severity", "message")
    objects = [{name: getattr(each, name) for name in fields} for each in findings]
    return json.dumps(objects, indent=2) + "\n"


def _as_github(findings: Sequence[Finding]) -> str:
    def escaped(text: str, special: str = "") -> str:
        return printable("".join(f"%{ord(c):02X}" if c in "%\r\n" + special else c for c in text))

    return "".join(
        f"::{each.severity} file={escaped(each.file, ':,')},line={each.line},col={each.column},"
        f"title={each.code}::{escaped(each.message)}\n"
        for each in findings
    )


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "text": _as_text,
    "json": _as_json,
    "github": _as_github,
}
