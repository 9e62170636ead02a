"""Marks an app where it is built, and brings the plugin to every process that serves it."""

from serve_ext._hooks import Extension, Hook, after
from serve_ext._ray import propagation, targets

EXTENSION = Extension(
    hooks=(
        after(targets.APP_BUILT, propagation.mark_app),
        Hook(targets.APP_BUILT, propagation.validate_app),
        after(targets.DEPLOYMENT_MADE, propagation.reach_replicas),
        Hook(targets.CONFIG_TO_PROTO, propagation.reach_controller),
        after(targets.INFO_MADE, propagation.reach_routers),
    ),
    needs=targets.MARK_INTERNALS,
)
