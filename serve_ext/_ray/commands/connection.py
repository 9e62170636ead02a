"""Finds the cluster that a command is to work on, and joins it within a bounded time."""

import logging
import os
import socket
import textwrap
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, TimeoutError
from contextlib import contextmanager, redirect_stdout
from typing import TypeVar
from urllib.parse import urlsplit

import ray
from ray._private.services import get_ray_address_from_environment
from ray.job_config import JobConfig

from serve_ext._terminal import CannotRun

T = TypeVar("T")

JOIN_S = 20.0
_LONGEST_CAUSE = 120
_DEFAULT_PORTS = {"http": 80, "https": 443}
_HINT = "Pass --address with the head's HOST:PORT or its dashboard's URL, or set RAY_ADDRESS."
_TOKEN_HINT = "If it needs a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."


def find(given: str | None, timeout_s: float) -> str:
    """An address at which something listens: HOST:PORT for the GCS, or else a URL."""
    # Taken out, because Ray lets these override an address that it is passed.
    from_environment = os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("RAY_API_SERVER_ADDRESS", None)
    address = given or from_environment or "auto"
    if address == "local":
        raise CannotRun(f"The address 'local' would start a new cluster. {_HINT}")
    try:
        # As `ray status` does.
        address = str(get_ray_address_from_environment(address, None))
    except ConnectionError:
        raise CannotRun(f"No Ray cluster is running on this machine. {_HINT}") from None
    try:
        parts = urlsplit(address if is_url(address) else f"//{address}")
        if parts.scheme not in ("", "ray", *_DEFAULT_PORTS):
            raise ValueError("a URL must begin with http, https or ray")
        port = parts.port or _DEFAULT_PORTS.get(parts.scheme)
        if not (parts.hostname and port):
            raise ValueError("it needs a host and a port")
        # HTTP may go by way of a proxy, and fails quickly by itself.
        if parts.scheme not in _DEFAULT_PORTS:
            socket.create_connection((parts.hostname, port), timeout_s).close()
    except (OSError, ValueError) as error:
        raise CannotRun(f"No Ray cluster answers at {address}: {error}. {_HINT}") from None
    return address


def is_url(address: str) -> bool:
    return "://" in address


def reach(address: str, action: Callable[[], T], within_s: float) -> T:
    """Ray's clients retry for minutes or wait for ever, and cannot be told otherwise."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        with redirect_stdout(None):
            return outcome.result(within_s)
    except TimeoutError:
        raise CannotRun(
            f"{address} did not answer as a Ray cluster within {within_s:g} s. {_HINT}"
        ) from None
    except Exception as error:
        why = textwrap.shorten(str(error), _LONGEST_CAUSE).rstrip(".")
        raise CannotRun(
            f"Could not reach the cluster at {address}: {why}. Check the address. {_TOKEN_HINT}"
        ) from None


@contextmanager
def joined(address: str, timeout_s: float, has_java_path: bool = True) -> Iterator[None]:
    def join() -> None:
        # A job that uses Java leaves no actor classes in the cluster. Only a job with a search
        # path looks for them in its own installation too.
        job = JobConfig(code_search_path=[os.path.dirname(__file__)] * has_java_path)
        ray.init(address=address, job_config=job, logging_level=logging.ERROR, log_to_driver=False)

    reach(address, join, JOIN_S + timeout_s)
    try:
        yield
    finally:
        ray.shutdown()
