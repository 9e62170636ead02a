"""Writes the dashboard and the rules, and never replaces an edited copy unasked."""

from pathlib import Path

from serve_ext._dashboard import alerts, panels
from serve_ext._terminal import FINE, INCOMPLETE, printable, say


def run(folder: str, may_replace: bool) -> int:
    files = {
        Path(folder, "serve-ext-dashboard.json"): panels.dashboard().encode(),
        Path(folder, "serve-ext-alerts.yaml"): alerts.rules().encode(),
    }
    try:
        for path, content in files.items():
            if not may_replace and path.exists() and path.read_bytes() != content:
                say(f"{path} is there already, and differs. Pass --force, or name another folder.")
                return INCOMPLETE
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_bytes(content)
    except OSError as error:
        say(f"Cannot write {error.filename or folder}: {error.strerror}. Name another folder.")
        return INCOMPLETE
    dashboard, rules = (printable(str(path)) for path in files)
    print(f"Import {dashboard} into Grafana.\nAdd {rules} to Prometheus's rule_files.")
    return FINE
