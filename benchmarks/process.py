"""Runs a contestant in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import requests

from testkit.cluster import free_port, wait_until


@contextmanager
def running(
    module: str, kind: str, arguments: Sequence[str], body: Any, variables: Mapping[str, str] = {}
) -> Iterator[str]:
    """Yields its URL, once it answers `body` there."""
    port, quiet = free_port(), subprocess.DEVNULL
    command = [sys.executable, "-m", module, kind, str(port), *arguments]
    url = f"http://127.0.0.1:{port}/predict"

    def answers() -> bool:
        if server.poll() is not None:
            raise SystemExit(f"{kind} did not start. Run it alone to see why: {' '.join(command)}")
        with suppress(requests.RequestException):
            return requests.post(url, json=body, timeout=10).ok
        return False

    environment = {**os.environ, **variables, "TMPDIR": os.environ["HOME"]}
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            wait_until(answers, 120)
            yield url
        finally:
            # With its own descendants: LitServe leaves its workers behind.
            process = psutil.Process(server.pid)
            for each in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
