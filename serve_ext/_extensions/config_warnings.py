"""Warnings, at deployment time, about keys that Ray ignores."""

from serve_ext._hooks import Extension, Hook, after
from serve_ext._ray import config_warnings, targets

EXTENSION = Extension(
    hooks=(
        *(Hook(target, config_warnings.note_section) for target in targets.SECTIONS_MADE),
        Hook(targets.CONFIG_ASSIGNED, config_warnings.note_assignment),
        after(targets.APP_BUILT, config_warnings.warn_for_app),
        Hook(targets.YAML_APPLIED, config_warnings.warn_for_yaml),
    ),
    requires=("propagation",),
)
