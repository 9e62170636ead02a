"""Writes ahead which batch sizes a replica runs, so that its successor learns of a fatal one.

A record is kept in Ray's key-value store, which outlives replicas and needs no router on the way.
A replica that shuts down removes its own. So a record whose actor is gone tells of a death.
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.serve._private.constants import SERVE_NAMESPACE

from serve_ext._log import contained
from serve_ext._replica.deaths import Death, Deaths

_NAMESPACE = b"serve_ext"
# The store usually answers in a millisecond. While it is down, Serve goes on without it.
_LONGEST_WAIT_S = 0.25


class BlackBox:
    """This replica's record, and those that earlier replicas of the same code have left."""

    def __init__(self, replica: Any) -> None:
        deployment = replica._deployment_id
        self._prefix = json.dumps([1, deployment.app_name, deployment.name])
        self._key = self._prefix + replica._replica_id.to_full_id_str()
        self._version = replica._version.code_version
        # For each function: the largest rung that it has begun, and the largest batch it has run.
        self._sizes: dict[str, int] = {}
        self._survived: dict[str, int] = {}
        self._has_worked, self._is_closed = True, False
        self._deaths = Deaths()
        # One thread, so that writes stay in order and never block an event loop for long.
        self._thread = ThreadPoolExecutor(1, "serve_ext_black_box")
        self._reading = self._submit(self._read)

    def largest(self, function: str) -> float:
        """No size beyond stock's is safe until the records have been read."""
        return self._deaths.largest(function, time.time()) if self._reading.done() else 0

    def will_run(self, function: str, size: int) -> None:
        if size > self._sizes.get(function, 0) and not self._is_closed:
            self._sizes[function], self._has_worked = size, False
            wait([self._write()], _LONGEST_WAIT_S)

    def has_run(self, function: str, size: int, rung: int) -> None:
        self._survived[function] = max(size, self._survived.get(function, 0))
        if not (self._has_worked or self._is_closed) and rung >= self._sizes.get(function, 0):
            self._has_worked = True
            self._write()

    def close(self) -> None:
        self._is_closed = True
        if self._sizes:
            wait([self._submit(_delete, self._key)], _LONGEST_WAIT_S)

    def _write(self) -> Future[None]:
        # A successor keeps to half of each, and that much must have been seen to work.
        sizes = {f: min(size, 2 * self._survived.get(f, 0)) for f, size in self._sizes.items()}
        record = {"version": self._version, "sizes": sizes, "worked": self._has_worked}
        return self._submit(_put, self._key, record)

    def _submit(self, work: Callable[..., None], *args: Any) -> Future[None]:
        def attempt() -> None:
            with contained("keeping a replica's record"), suppress(RayError):
                work(*args)

        return self._thread.submit(attempt)

    def _read(self) -> None:
        found, now = {}, time.time()
        for key in internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE):
            name, text = key.decode(), internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
            if not text or _is_alive(name.removeprefix(self._prefix)):
                continue
            if (record := json.loads(text))["version"] != self._version:
                _delete(name)
                continue
            if "noticed_at" not in record:
                _put(name, record := {**record, "noticed_at": now})
            found[name] = Death(record["sizes"], record["worked"], record["noticed_at"])
        self._deaths = Deaths(found.values())
        for name, death in found.items():
            if self._deaths.is_forgotten(death, now):
                _delete(name)


def _put(key: str, record: dict[str, Any]) -> None:
    internal_kv._internal_kv_put(key, json.dumps(record), namespace=_NAMESPACE)


def _delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def _is_alive(actor_name: str) -> bool:
    try:
        return bool(ray.get_actor(actor_name, SERVE_NAMESPACE))
    except ValueError:
        return False
