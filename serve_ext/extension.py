"""What it takes to write an extension. The built-in ones are written with the same names.

An extension is an `Extension` object, registered in the entry-point group `serve_ext.extensions`.
It is applied in every process that serves an app which imported the plugin. Those processes serve
other apps too, so each hook asks `is_marked` before it acts.
"""

from typing import Any

from serve_ext._hooks import Extension, Hook, Target, after
from serve_ext._log import contained
from serve_ext._ray import marker
from serve_ext._ray.targets import APP_BUILT

__all__ = ["APP_BUILT", "Extension", "Hook", "Target", "after", "contained", "is_marked"]


def is_marked(subject: Any, extension: str) -> bool:
    """Whether the app was built with the plugin imported and the named extension active.

    Args:
        subject: A built `Deployment`, Ray's `Replica` object, or a `DeploymentConfig`.
        extension: The name of the extension's entry point.
    """
    return marker.is_marked(getattr(subject, "_deployment_config", subject), extension)
