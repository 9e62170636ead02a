"""Limits sized for batches, and our own queue behind `@serve.batch`."""

from serve_ext._hooks import Extension, Hook
from serve_ext._ray import batch_queue, sizing, targets
from serve_ext._ray.replica import replica

EXTENSION = Extension(
    hooks=(
        Hook(targets.APP_BUILT, sizing.size_app),
        Hook(targets.YAML_APPLIED, sizing.size_under_yaml),
        Hook(targets.REPLICA_STARTED, replica.start),
        Hook(targets.REPLICA_RECONFIGURED, replica.reconfigure),
        Hook(targets.USER_CODE_WRAPPED, replica.start_locally),
        Hook(targets.BATCH_QUEUE, batch_queue.queue),
        Hook(targets.BATCH_SETTING_CHANGED, batch_queue.change_setting),
        Hook(targets.BATCH_PICKLED, batch_queue.pickle_holder),
    ),
    needs=targets.BATCH_INTERNALS,
    requires=("propagation",),
    on_deactivate=batch_queue.remove_queues,
)
