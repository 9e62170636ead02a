"""Tenants' names, and what each has used. A name is outside input, so all here is bounded."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from serve_ext._core.averages import Recent

LONGEST_NAME = 128
MOST_REMEMBERED = 256
# What has been used fades by a factor of e in this time.
_MEMORY_S = 30.0
# A price follows about so many requests. Its noise averages out over the charges, whereas its lag
# is never made up for: a tenant whose requests get dearer has this many at the old price.
_PRICED_BY = 4
_SHOWN = 10


def name_of(given: str | bytes) -> str:
    """Any id gives a short text, and ids that differ give different ones."""
    raw = given if isinstance(given, bytes) else given.encode(errors="backslashreplace")
    if len(raw) <= LONGEST_NAME:
        return raw.decode(errors="backslashreplace").strip()
    start = raw[: LONGEST_NAME // 2].decode(errors="backslashreplace")
    return f"{start}...{hashlib.sha256(raw).hexdigest()[:16]}"


class Prices:
    """The seconds of the model's time that a request of each tenant takes."""

    def __init__(self, by_tenant: Mapping[str, float] | None = None, usual_s: float = 0) -> None:
        # Until anything has been measured, all requests cost the same. It is little, so that no
        # tenant is in debt once the real costs are known.
        self.by_tenant, self.usual_s = dict(by_tenant or {}), usual_s or 1e-4

    def __call__(self, tenant: str) -> float:
        return self.by_tenant.get(tenant) or self.usual_s


class _Used:
    """One tenant's part of a `Usage`. The sums are scaled up as time passes, and so fade."""

    def __init__(self) -> None:
        self.work_s = self.requests = self.wait_s = self.refused = 0.0
        self.price = Recent(memory=_PRICED_BY)


class Usage:
    """What the heaviest tenants have lately used of one replica, queue or batched function."""

    def __init__(self) -> None:
        self.prices = Prices()
        self._tenants: dict[str, _Used] = {}
        # All tenants together, those that have been forgotten included.
        self._all = _Used()
        self._since = -math.inf

    def served(self, tenant: str, work_s: float, wait_s: float, now: float) -> None:
        scale = self._scale(now)
        for used in self._all, (own := self._of(tenant)):
            used.work_s += scale * work_s
            used.wait_s += scale * wait_s
            used.requests += scale
            # One that left before it was worked on says nothing of what the next will cost.
            if work_s:
                used.price.add(work_s)
        self.prices.by_tenant[tenant] = own.price.mean
        self.prices.usual_s = self._all.price.mean or self.prices.usual_s

    def refused(self, tenant: str, now: float) -> None:
        scale = self._scale(now)
        self._of(tenant).refused += scale

    def describe(self, now: float) -> dict[str, Any] | None:
        """The recent sums of all tenants, and of the heaviest. Any thread may ask."""
        if not (tenants := self._tenants.copy()):
            return None
        kept = math.exp((self._since - now) / _MEMORY_S)
        by_work = sorted(tenants, key=lambda name: tenants[name].work_s)
        by_refusals = sorted(tenants, key=lambda name: tenants[name].refused)
        return {
            "work_s": kept * self._all.work_s,
            "tenants": {
                name: {
                    key: kept * getattr(tenants[name], key)
                    for key in ("work_s", "requests", "wait_s", "refused")
                }
                for name in {*by_work[-_SHOWN:], *by_refusals[-_SHOWN:]}
            },
        }

    def _of(self, tenant: str) -> _Used:
        if (used := self._tenants.get(tenant)) is None:
            if len(self._tenants) >= 2 * MOST_REMEMBERED:
                self._forget_the_lighter_half()
            used = self._tenants[tenant] = _Used()
        return used

    def _forget_the_lighter_half(self) -> None:
        usual_s, tenants = self.prices.usual_s, self._tenants
        by_use = sorted(tenants, key=lambda t: tenants[t].work_s + usual_s * tenants[t].refused)
        for tenant in by_use[:MOST_REMEMBERED]:
            del tenants[tenant]
            self.prices.by_tenant.pop(tenant, None)

    def _scale(self, now: float) -> float:
        """New values weigh more, so that no old one need change (forward decay: Cormode, 2009)."""
        if now - self._since > 10 * _MEMORY_S:
            kept, self._since = math.exp((self._since - now) / _MEMORY_S), now
            for used in self._all, *self._tenants.values():
                used.work_s, used.wait_s = kept * used.work_s, kept * used.wait_s
                used.requests, used.refused = kept * used.requests, kept * used.refused
        return math.exp((now - self._since) / _MEMORY_S)
