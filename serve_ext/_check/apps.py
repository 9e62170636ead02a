"""Checks Python apps. Each is built in a process of its own, so that none affects the next."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from serve_ext._check.findings import Finding, finding
from serve_ext._check.locate import Config
from serve_ext._check.rules import Fault, applications
from serve_ext._check.source import Source

_BUILD_TIMEOUT_S = 300


def check_import_path(import_path: str, app_dir: str) -> Iterator[Finding | None]:
    for each in _build({"import_path": import_path}, app_dir):
        if each["file"]:
            text = Path(each["file"]).read_text(encoding="utf-8", errors="replace")
            source = Source(each["file"], text)
            yield source.finding(source.starts[each["line"] - 1], each["code"], each["message"])
        else:
            yield finding(import_path, each["code"], each["message"])


def check_config(config: Config, app_dir: str, known: list[Fault]) -> list[Fault]:
    """What building the config's apps adds to the faults that are `known` from its text."""
    faults = []
    for app in applications(config):
        if not (path := app.get("import_path")):
            continue
        deployments = app.get("deployments")
        by_name = {
            name.text: name
            for deployment in (deployments.items if deployments else None) or ()
            if (name := deployment.get("name"))
        }
        for each in _build(app.value(), app_dir):
            if not any(each["message"].endswith(fault.message) for fault in known):
                faults.append(Fault(by_name.get(each["name"], path), each["code"], each["message"]))
    return faults


def _build(application: dict[str, Any], app_dir: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        # Through a file, as the app may print anything.
        result = Path(folder, "result.json")
        try:
            process = subprocess.run(
                [sys.executable, "-m", "serve_ext._ray.app_check", app_dir, str(result)],
                input=json.dumps(application, default=str).encode(),
                capture_output=True,
                timeout=_BUILD_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            why = f"it took over {_BUILD_TIMEOUT_S} s"
        else:
            if result.exists():
                return list(json.loads(result.read_text()))
            lines = process.stderr.decode(errors="replace").strip().splitlines()
            why = lines[-1] if lines else f"it exited with code {process.returncode}"
    message = (
        f"Could not build {application['import_path']}: {why.rstrip('.')}. "
        "Run this where the app's imports work, or pass --app-dir."
    )
    return [{"name": None, "file": None, "code": "build-failed", "message": message}]
