"""Marks an app where it is built, and brings the plugin to every process that serves it."""

from serve_ext._propagation.adapter import loaders, targets
from serve_ext.extension import APP_BUILT, Extension, Hook, after

EXTENSION = Extension(
    hooks=(
        after(APP_BUILT, loaders.mark_app),
        Hook(APP_BUILT, loaders.validate_app),
        after(targets.DEPLOYMENT_MADE, loaders.reach_replicas),
        Hook(targets.CONFIG_TO_PROTO, loaders.reach_controller),
        after(targets.INFO_MADE, loaders.reach_routers),
        Hook(targets.METADATA_COPIED, loaders.copy_metadata),
    ),
    needs=targets.MARK_INTERNALS,
)
