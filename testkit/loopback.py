"""Keeps a local Ray cluster on 127.0.0.1, and apart from any other cluster of the user's."""

import atexit
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def confine() -> None:
    if "RAY_RAYLET_PID" in os.environ:
        # A worker has its driver's settings. It is also killed, and would leave its folder behind.
        return
    scratch = tempfile.mkdtemp(prefix="sx")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    # Without this file in the home folder, Ray asks cloud metadata services where it runs.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(Path(cache, "huggingface")))
    for name in ("RAY_ADDRESS", "RAY_DASHBOARD_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    os.environ.update(
        HOME=scratch,
        RAY_TMPDIR=scratch,
        # Ray's default varies by release. Child processes keep their parent's token.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(),
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this makes Ray bind 127.0.0.1 on Linux too.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # So that Ray's jobs find this environment's commands.
        PATH=os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", ""))),
        # So that Ray's workers can import the apps.
        PYTHONPATH=os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH")))),
    )
