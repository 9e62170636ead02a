"""Checks Python apps. Each is built in a process of its own, so that none affects the next."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serve_ext._check.locate import Config
from serve_ext._check.source import Source
from serve_ext._core.finding import Finding

_BUILD_TIMEOUT_S = 300


def check_import_path(import_path: str, app_dir: str) -> Iterator[Finding | None]:
    for each in map(_with_its_name, _build({"import_path": import_path}, app_dir)):
        if each.file:
            source = Source(
                each.file, Path(each.file).read_text(encoding="utf-8", errors="replace")
            )
            yield source.located(each._replace(offset=source.starts[each.line - 1]))
        else:
            yield each._replace(file=import_path)


def check_config(config: Config, app_dir: str, known: list[Finding]) -> list[Finding]:
    """What building the config's apps adds to the findings that are `known` from its text."""
    findings, said = [], {(each.code, each.message) for each in known}
    for app in config.applications():
        if not (path := app.get("import_path")):
            continue
        deployments = app.get("deployments")
        by_name = {
            name.text: name
            for deployment in (deployments.items if deployments else None) or ()
            if (name := deployment.get("name"))
        }
        for each in _build(app.value(), app_dir):
            if (each.code, each.message) not in said:
                offset = by_name.get(each.deployment, path).offset
                findings.append(_with_its_name(each)._replace(offset=offset))
    return findings


def _with_its_name(finding: Finding) -> Finding:
    prefix = f"{finding.deployment}: " if finding.deployment is not None else ""
    return finding._replace(message=prefix + finding.message.removeprefix(prefix))


def _build(application: dict[str, Any], app_dir: str) -> list[Finding]:
    with tempfile.TemporaryDirectory() as folder:
        # Through a file, as the app may print anything.
        result = Path(folder, "result.json")
        try:
            process = subprocess.run(
                [sys.executable, "-m", "serve_ext._ray.commands.build", app_dir, str(result)],
                input=json.dumps(application, default=str).encode(),
                capture_output=True,
                timeout=_BUILD_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            why = f"it took over {_BUILD_TIMEOUT_S} s"
        else:
            if result.exists():
                return [Finding(**each) for each in json.loads(result.read_text())]
            lines = process.stderr.decode(errors="replace").strip().splitlines()
            why = lines[-1] if lines else f"it exited with code {process.returncode}"
    message = (
        f"Could not build {application['import_path']}: {why.rstrip('.')}. "
        "Run this where the app's imports work, or pass --app-dir."
    )
    return [Finding("build-failed", message)]
