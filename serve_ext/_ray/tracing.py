"""With Serve's tracing on, a call's wait for its batch and that batch are spans of its trace."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from serve_ext import _clock
from serve_ext._batching.call import Call
from serve_ext._log import contained
from serve_ext._ray.names import BatchTraceContextManager


@contextmanager
def spans(function: str, calls: Sequence[Call]) -> Iterator[None]:
    """A span has one parent, so each call's trace gets one for the batch.

    As on stock, the handler's own spans go to the oldest call's trace. The others link to it.
    """
    # Serve's tracing needs this package, so it is there.
    from opentelemetry import trace

    running: list[Any] = []
    handlers_context = calls[0].trace_context
    with contained("tracing a batch"):
        tracer, now, now_ns = trace.get_tracer("serve_ext"), _clock.now(), time.time_ns()
        attributes: dict[str, Any] = {"function_name": function, "batch_size": len(calls)}
        for call in calls:
            if not trace.get_current_span(call.trace_context or {}).is_recording():  # type: ignore[arg-type]
                continue
            if not call.has_span_of_wait:
                call.has_span_of_wait = True
                since_ns = now_ns - round(1e9 * (now - call.since))
                tracer.start_span(
                    f"wait for batch {function}", call.trace_context, start_time=since_ns
                ).end(now_ns)
            links = [trace.Link(each.get_span_context()) for each in running[:1]]
            span = tracer.start_span(
                f"batch {function}",
                call.trace_context,
                attributes=attributes,
                links=links,
                start_time=now_ns,
            )
            running.append(span)
            if call is calls[0]:
                handlers_context = trace.set_span_in_context(span, call.trace_context)
    try:
        with BatchTraceContextManager(handlers_context):
            yield
    except Exception as error:
        for span in running:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        with contained("tracing a batch"):
            for span in running:
                span.end()
