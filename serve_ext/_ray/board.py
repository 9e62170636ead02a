"""The board on which replicas behind HAProxy share their outcomes, in Ray's key-value store."""

import json
from typing import Any

from ray.exceptions import RayError

from serve_ext._core.protocol import TOKEN
from serve_ext._ray.ledger import LONGEST_WAIT_S, NAMESPACE, board_prefix_of
from serve_ext._ray.names import internal_kv_get_gcs_client
from serve_ext._routing.outliers import Counts
from serve_ext._routing.self_ejection import BoardDown, Post


class StoredBoard:
    """It has a key for each replica. Those of another release are under another prefix."""

    def __init__(self, deployment: Any, replica: str) -> None:
        self._prefix, self._replica = board_prefix_of(deployment) + TOKEN.encode(), replica

    async def post(self, post: Post) -> None:
        await _ask("put", self._key(self._replica), json.dumps(post).encode(), True)

    async def others(self) -> dict[str, Post]:
        keys = [key for key in await _ask("keys", self._prefix) if key != self._key(self._replica)]
        posts = {}
        for key, text in (await _ask("multi_get", keys) if keys else {}).items():
            at, total, lately, *rest = json.loads(text)
            name = key.removeprefix(self._prefix).decode()
            posts[name] = Post(at, Counts(*total), Counts(*lately), *rest)
        return posts

    async def remove(self, replica: str) -> None:
        await _ask("del", self._key(replica), False)

    def _key(self, replica: str) -> bytes:
        return self._prefix + replica.encode()


async def _ask(verb: str, *arguments: Any) -> Any:
    method = getattr(internal_kv_get_gcs_client(), f"async_internal_kv_{verb}")
    try:
        return await method(*arguments, namespace=NAMESPACE, timeout=LONGEST_WAIT_S)
    except RayError as error:
        raise BoardDown from error
