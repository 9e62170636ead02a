"""The parts of Ray that batching wraps or reads. All are checked before any is wrapped."""

from serve_ext._ray.targets import having
from serve_ext.extension import Target

_BATCHING = "ray.serve.batching"
_CONTEXT = "ray.serve.context"

BATCH_QUEUE = Target(_BATCHING, "_LazyBatchQueueWrapper.queue")
# Not the setters themselves: wrapping those makes the user's class unpicklable.
BATCH_SETTING_CHANGED = Target(_BATCHING, "_LazyBatchQueueWrapper.__setattr__")
BATCH_PICKLED = Target(_BATCHING, "_LazyBatchQueueWrapper.__reduce_ex__")
BATCH_INTERNALS = (
    Target(
        _BATCHING,
        "_LazyBatchQueueWrapper.__init__",
        (
            "max_batch_size",
            "batch_wait_timeout_s",
            "max_concurrent_batches",
            "handle_batch_func",
            "batch_size_fn",
        ),
    ),
    Target(
        _BATCHING,
        "_SingleRequest",
        ("self_arg", "flattened_args", "future", "request_context", "trace_context"),
    ),
    Target(_BATCHING, "_GeneratorResult", ("result", "next_future")),
    Target(_CONTEXT, "_RequestContext", ("multiplexed_model_id", "_internal_request_id")),
    Target(_CONTEXT, "_set_batch_request_context"),
    Target(_CONTEXT, "_unset_request_context"),
    Target("ray._raylet", "async_task_id"),
    having(
        _BATCHING,
        "_LazyBatchQueueWrapper",
        "batch_size_fn batch_wait_timeout_s handle_batch_func max_batch_size "
        "max_concurrent_batches set_max_batch_size",
    ),
    having(
        "ray.serve._private",
        "constants",
        "BATCH_EXECUTION_TIME_BUCKETS_MS BATCH_SIZE_BUCKETS BATCH_UTILIZATION_BUCKETS_PERCENT "
        "BATCH_WAIT_TIME_BUCKETS_MS",
    ),
)
