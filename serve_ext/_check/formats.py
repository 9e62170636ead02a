"""The three ways to print findings."""

import json
from collections.abc import Callable, Sequence

from serve_ext._finding import Finding
from serve_ext._terminal import printable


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
