"""Keeps the ledger of a deployment's trials in Ray's key-value store.

That store outlives replicas, and needs no router on the way. It can write a key only if that is
new, which is how two replicas are kept from writing the same entry.
"""

import json
import time
import zlib
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from serve_ext._hooks import argument
from serve_ext._log import contained
from serve_ext._ray.names import (
    SERVE_NAMESPACE,
    get_system_memory,
    get_used_memory,
    internal_kv_get_gcs_client,
)
from serve_ext._replica.trials import AFTER_A_DEATH_S, Entry, LedgerDown, Pause

NAMESPACE = b"serve_ext"
# The store usually answers in a millisecond. While it is down, no new size is tried.
LONGEST_WAIT_S = 0.5
# Ray itself ends processes once this share of a node's memory is in use.
_USABLE_MEMORY = 0.95


class StoredLedger:
    """The ledger of one version of a deployment."""

    def __init__(self, deployment: Any, code_version: str, user_config: Any) -> None:
        self._code_version, self._every_version = code_version, _prefix_of(deployment)
        # `reconfigure` may load another model, of which the sizes that have worked say nothing.
        config = zlib.crc32(json.dumps(user_config, default=repr).encode())
        self.prefix = self._every_version + json.dumps([code_version, config]).encode()

    def latest(self) -> tuple[int, Entry]:
        # An entry is removed once the next is written, so it may be gone when it is asked for.
        while numbers := self._numbers():
            if text := _ask("get", self._key(number := max(numbers))):
                return number, json.loads(text)
        return 0, self._first_entry()

    def append(self, number: int, entry: Entry) -> bool:
        if not _ask("put", self._key(number), json.dumps(entry).encode(), False):
            return False
        # A replica that was slow may have written a number that had been used and removed.
        newest = self._key(max(self._numbers(), default=number))
        for key in _ask("keys", self._every_version if number == 1 else self.prefix):
            is_later = key.startswith(self.prefix) and key >= newest
            if not is_later:
                _ask("del", key, False)
        return newest == self._key(number)

    def is_alive(self, replica: str) -> bool:
        try:
            return bool(ray.get_actor(replica, SERVE_NAMESPACE))
        except ValueError:
            return False

    def _key(self, number: int) -> bytes:
        return self.prefix + b"%012d" % number

    def _numbers(self) -> list[int]:
        return [int(key.removeprefix(self.prefix)) for key in _ask("keys", self.prefix)]

    def _first_entry(self) -> Entry:
        """It takes in the records of earlier releases, which kept one for each replica."""
        entry = Entry(replica="", trying=None, worked={}, pauses={})
        for key in _ask("keys", self._every_version + b"SERVE_REPLICA"):
            record = json.loads(_ask("get", key) or "{}")
            replica = key.removeprefix(self._every_version).decode()
            was_on_trial = record.get("version") == self._code_version and not record["worked"]
            if was_on_trial and not self.is_alive(replica):
                until = record.get("noticed_at", time.time()) + AFTER_A_DEATH_S
                for function, size in record["sizes"].items():
                    entry["worked"][function] = size // 2
                    entry["pauses"][function] = Pause(until=until, replica=replica, deaths=1)
        return entry


def forget(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """In the controller, once the last replica of a deployment that was deleted has gone."""
    # If the store is down, the next deployment of that name removes it.
    with contained("removing the ledger of a deployment"), suppress(LedgerDown):
        for prefix_of in _prefix_of, board_prefix_of:
            _ask("del", prefix_of(argument(args, kwargs, 0, "deployment_id")), True)
    return wrapped(*args, **kwargs)


def free_bytes() -> float:
    """The memory that is free in this node, or in its cgroup if that has less."""
    return float(_USABLE_MEMORY * get_system_memory() - get_used_memory())


def board_prefix_of(deployment: Any) -> bytes:
    """That of the outcomes which its replicas share behind HAProxy (`board.py`)."""
    return b"outcomes" + _prefix_of(deployment)


def _prefix_of(deployment: Any) -> bytes:
    return json.dumps([1, deployment.app_name, deployment.name]).encode()


def _ask(verb: str, *arguments: Any) -> Any:
    method = getattr(internal_kv_get_gcs_client(), f"internal_kv_{verb}")
    try:
        return method(*arguments, namespace=NAMESPACE, timeout=LONGEST_WAIT_S)
    except RayError as error:
        raise LedgerDown from error
