"""Measures how much of a replica's time each tenant takes, for routers, metrics and the doctor."""

import threading

from serve_ext import _clock
from serve_ext._core.request import Terms
from serve_ext._core.stats import STATS, Family, tenant_tag
from serve_ext._core.tenants import Usage


class TenantMeter:
    """A replica has one from the first request that names a tenant. Any thread may use it."""

    def __init__(self) -> None:
        self.usage, self._lock = Usage(), threading.Lock()
        self._requests = Family("serve_ext_tenant_requests", "tenant")
        self._seconds = Family("serve_ext_tenant_seconds", "tenant")
        self._watch = STATS.watch("tenants", lambda: self.usage.describe(_clock.now()))

    def served(self, terms: Terms, work_s: float, wait_s: float) -> None:
        with self._lock:
            self.usage.served(terms.tenant, work_s, wait_s, _clock.now())
            self._requests[tenant_tag(terms),].add()
            if work_s > 0:
                self._seconds[tenant_tag(terms),].add(work_s)

    def prices(self) -> tuple[dict[str, float], float]:
        prices = self.usage.prices
        return prices.by_tenant.copy(), prices.usual_s
