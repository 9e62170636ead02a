"""Warnings, at deployment time, about keys that Ray ignores."""

from serve_ext._config.adapter import ignored_keys, targets
from serve_ext._ray.targets import YAML_APPLIED
from serve_ext.extension import APP_BUILT, Extension, Hook, after

EXTENSION = Extension(
    hooks=(
        *(Hook(target, ignored_keys.note_section) for target in targets.SECTIONS_MADE),
        Hook(targets.CONFIG_ASSIGNED, ignored_keys.note_assignment),
        after(APP_BUILT, ignored_keys.warn_for_app),
        Hook(YAML_APPLIED, ignored_keys.warn_for_yaml),
    ),
    requires=("propagation",),
)
