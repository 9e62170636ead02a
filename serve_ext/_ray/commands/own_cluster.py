"""A cluster that a command starts for itself, on 127.0.0.1, and ends again.

`serve.shutdown()` is never called here. If Ray is not connected, as after a failed start, that
function joins any cluster that it can find and deletes the apps there.
"""

import io
import logging
import os
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

import psutil
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve import context

from serve_ext._hooks import wrap
from serve_ext._terminal import CannotRun, free_port, interrupted_afterwards, uninterrupted

# Ray's count of CPUs is only a number here. What fits on the machine is measured.
_CPUS = 256
_OBJECT_STORE_BYTES = 200_000_000
# A socket's path may have 103 bytes on macOS, and Ray adds about 80 to this folder's.
_LONGEST_FOLDER = 12
_LONGEST_CAUSE = 200


@contextmanager
def own_cluster() -> Iterator[None]:
    """Start Ray and Serve. The caller has isolated the environment before Ray was imported."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
    with ExitStack() as undo:
        try:
            folder = tempfile.TemporaryDirectory(
                prefix="sx", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
            )
            undo.enter_context(folder)
            undo.callback(_end_ray)
            # A driver that has been interrupted as it connects can crash when it ends.
            with interrupted_afterwards():
                _start_ray(folder.name)
            serve.start(http_options={"host": "127.0.0.1", "port": free_port()})
        except Exception as error:
            why = textwrap.shorten(str(error), _LONGEST_CAUSE).rstrip(".")
            raise CannotRun(
                f"Could not start a cluster on this machine: {why}. Mend that first."
            ) from None
        client = context._get_global_client()
        yield
        # After an error or an interrupt, nothing waits for the replicas to drain.
        _end_serve(client)


def _start_ray(folder: str) -> None:
    # Even with no dashboard, Ray starts the dashboard's process for its usage statistics, and even
    # with those off, that process asks the clouds' metadata services where it runs.
    unwrap = wrap("ray._private.node", "Node.start_api_server", lambda *_: None)
    try:
        ray.init(
            address="local",
            num_cpus=_CPUS,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
            _system_config={"enable_worker_prestart": False},
        )
    finally:
        unwrap()


def _end_ray() -> None:
    """End every process that this one has started, as a replica that is busy would outlive Ray."""
    with uninterrupted():
        started = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def _end_serve(client: Any) -> None:
    """Let the replicas and HAProxy end in order, through the client of our own controller."""
    # Ray reports the end of its own controller as a failure.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), suppress(RayError):
        client.shutdown()
