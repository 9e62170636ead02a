"""Budgets in local testing mode, where a call meets neither a router nor a replica."""

import math
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

from serve_ext._admission import scope
from serve_ext._admission.adapter import metadata
from serve_ext._admission.adapter.timeout import TimedResult
from serve_ext._admission.policy.terms import NO_TERMS, on_arrival
from serve_ext._ray.stored_options import LastGood
from serve_ext.extension import contained


def assign(wrapped: Any, router: Any, args: Any, kwargs: Any) -> Any:
    terms, callee = NO_TERMS, router._user_callable_wrapper
    with contained("reading a local call's budget"):
        options = LastGood().update(router._deployment_id.name, callee._deployment_config)
        terms = on_arrival(metadata.read(args[0]), options.admission, False, scope.clock())
    if terms == NO_TERMS and not scope.current.get():
        return wrapped(*args, **kwargs)
    context, own = copy_context(), scope.Scope(terms._replace(cutoff=math.inf))
    context.run(scope.current.set, own)
    result = context.run(wrapped, *args, **kwargs).result()
    result.add_done_callback(lambda _: own.close())
    if terms.cutoff < math.inf:
        result = TimedResult(result, terms.cutoff, callee._user_code_event_loop)
    assigned: Future[Any] = Future()
    assigned.set_result(result)
    return assigned
