"""Runs the doctor on a cluster's head, as a Ray job, for those who can reach only a URL."""

import json
import re
import time
from typing import Any

from ray.job_submission import JobSubmissionClient

from serve_ext._core.protocol import TOKEN
from serve_ext._ray.commands.connection import JOIN_S, reach
from serve_ext._terminal import INCOMPLETE, CannotRun

_START_S = 30.0
_POLL_S = 0.25
# The doctor waits for the cluster, for the controller, and for the processes.
_WAITS = 3
_RAYS_NOTICE = "Running entrypoint for job"
_REPORT = re.compile(r'^\{\s*"deployments"', re.MULTILINE)


def report(address: str, timeout_s: float, p99_ms: float | None) -> dict[str, Any]:
    client = reach(address, lambda: JobSubmissionClient(address), JOIN_S + timeout_s)
    within_s = _START_S + JOIN_S + _WAITS * timeout_s
    flags = f"--timeout {timeout_s}" + (f" --p99-ms {p99_ms}" if p99_ms else "")
    exit_code, output = reach(address, lambda: _run(client, flags), within_s)
    if not (start := _REPORT.search(output)):
        raise CannotRun(
            f"The doctor could not run on the head of {address}: {_cause(output):.300}. "
            "Install serve_ext there, with serve-ext on its PATH."
        )
    result: dict[str, Any] = json.JSONDecoder().raw_decode(output, start.start())[0]
    if exit_code == INCOMPLETE:
        raise CannotRun(" ".join(result["problems"]))
    if result.get("release") != TOKEN:
        raise CannotRun(
            f"The head of {address} has another release of serve_ext. Install the same one here, "
            "or run the doctor on the head."
        )
    return result


def _cause(output: str) -> str:
    # Ray's own notice is buffered, so it can come after the job's last words.
    lines = [line for line in output.strip().splitlines() if not line.startswith(_RAYS_NOTICE)]
    return lines[-1].rstrip(".") if lines else "no output"


def _run(client: Any, flags: str) -> tuple[int | None, str]:
    job = client.submit_job(entrypoint=f"serve-ext doctor --format json {flags}")
    while not (info := client.get_job_info(job)).status.is_terminal():
        time.sleep(_POLL_S)
    # The job stays listed. If it were deleted now, Ray's monitor would write it back as failed.
    return info.driver_exit_code, client.get_job_logs(job) or info.message or ""
