"""Counts a replica's requests by the method that they call. A handler can read `counts`."""

from collections import Counter
from typing import Any

from serve_ext.extension import Extension, Hook, Target, contained, is_marked

counts: Counter[str] = Counter()

# If the installed Ray lacks either of these, the extension warns once and stays off.
REQUEST_STARTS = Target(
    "ray.serve._private.replica", "Replica._start_request", ("request_metadata",)
)
METADATA = Target("ray.serve._private.common", "RequestMetadata", fields=("call_method",))


def count(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    # A fault in this block is logged once, and the request goes on.
    with contained("counting a request"):
        if is_marked(replica, "request_counter"):
            metadata = args[0] if args else kwargs["request_metadata"]
            counts[metadata.call_method] += 1
    return wrapped(*args, **kwargs)


EXTENSION = Extension(
    hooks=(Hook(REQUEST_STARTS, count),), needs=(METADATA,), requires=("propagation",)
)
