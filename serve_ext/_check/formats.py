"""The ways to print findings."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from serve_ext._core.finding import SEVERITIES, Finding
from serve_ext._terminal import printable

_GITHUB_LEVELS = {"note": "notice"}
_SARIF = "https://json.schemastore.org/sarif-2.1.0.json"
_SARIF_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"})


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
        f"::{_GITHUB_LEVELS.get(each.severity, each.severity)} "
        f"file={escaped(each.file, ':,')},line={each.line},col={each.column},"
        f"title={each.code}::{escaped(each.message)}\n"
        for each in findings
    )


def _as_sarif(findings: Sequence[Finding]) -> str:
    def location(finding: Finding) -> dict[str, object]:
        path = Path(finding.file)
        uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
        region = {"startLine": finding.line, "startColumn": finding.column}
        return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}

    rules = [
        {"id": code, "defaultConfiguration": {"level": level}} for code, level in SEVERITIES.items()
    ]
    results = [
        {
            "ruleId": each.code,
            "level": each.severity,
            # In SARIF, braces mark arguments, and square brackets a link.
            "message": {"text": each.message.translate(_SARIF_ESCAPES)},
            "locations": [location(each)],
        }
        for each in findings
    ]
    run = {
        "tool": {"driver": {"name": "serve-ext", "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"$schema": _SARIF, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {
    "text": _as_text,
    "json": _as_json,
    "github": _as_github,
    "sarif": _as_sarif,
}
