"""Learns from the replicas what each tenant's requests cost, which only they can measure."""

import asyncio
import math
import random
from contextvars import Context

from serve_ext._core import protocol
from serve_ext._core.tenants import Prices
from serve_ext._routing.pool import Replica, ReplicaPool

_ASKED_EVERY_S = 0.25
# A replica that has not answered by then is not waited for.
_PATIENCE_S = 2.0


class RouterPrices:
    """The prices by which one router's queues charge tenants."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool, self._prices = pool, Prices()
        self._ask_after = -math.inf
        self._asking: asyncio.Task[None] | None = None

    def __call__(self, tenant: str) -> float:
        return self._prices(tenant)

    def refresh(self) -> None:
        """It is called for each request that names a tenant, and asks one replica now and then."""
        if (now := self._pool.loop.time()) >= self._ask_after and self._pool.replicas:
            if self._asking:
                self._asking.cancel()
            self._ask_after, replica = (
                now + _PATIENCE_S,
                random.choice([*self._pool.replicas.values()]),
            )
            self._asking = Context().run(self._pool.loop.create_task, self._ask(replica))

    async def _ask(self, replica: Replica) -> None:
        try:
            answer = await replica.link.say(protocol.PRICES)
        except Exception:
            return  # It lacks the plugin or cannot be reached, and the prices stay as they are.
        if answer:
            self._prices = Prices(*answer)
        self._ask_after = self._pool.loop.time() + _ASKED_EVERY_S
