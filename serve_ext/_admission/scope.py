"""The terms that are in force where code runs: its request's, and what it has asked for itself."""

import time
from contextvars import ContextVar

from serve_ext._admission.policy.terms import NO_TERMS, Terms
from serve_ext._context import of_a_request

# One clock for all terms in a process. It never leaves the process.
clock = time.monotonic


class Scope:
    """The terms of a request that is being served."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    def terms(self) -> Terms:
        return self._terms

    def close(self) -> None:
        """Tasks that outlive the request keep its context, but must not keep its deadline."""
        self._terms = NO_TERMS


class Asked(Scope):
    """A `serve_ext.request` block."""

    def __init__(self, outer: Scope | None, priority: int | None, timeout_s: float | None) -> None:
        self._outer = outer
        self._priority = priority
        self._timeout_s = timeout_s
        self._began_at = clock()

    def terms(self) -> Terms:
        terms = self._outer.terms() if self._outer else NO_TERMS
        terms = terms.within(self._timeout_s, self._began_at, enforced=True)
        return terms if self._priority is None else terms._replace(priority=self._priority)


current: ContextVar[Scope | None] = of_a_request(ContextVar("serve_ext_scope", default=None))


def terms() -> Terms:
    scope = current.get()
    return scope.terms() if scope else NO_TERMS
