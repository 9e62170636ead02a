"""The `batching` extension: our queue behind `@serve.batch`, and limits sized for it."""

from serve_ext._batching.adapter import queue, results, targets
from serve_ext._sizing.adapter import hooks as sizing
from serve_ext.extension import Extension, Hook

EXTENSION = Extension(
    hooks=(
        *sizing.HOOKS,
        *results.HOOKS,
        Hook(targets.BATCH_QUEUE, queue.queue),
        Hook(targets.BATCH_SETTING_CHANGED, queue.change_setting),
        Hook(targets.BATCH_PICKLED, queue.pickle_holder),
    ),
    needs=(*sizing.NEEDS, *results.NEEDS, *targets.BATCH_INTERNALS),
    requires=("propagation",),
    on_deactivate=queue.let_go,
)
