"""Import this where a Ray Serve app is built: it fills batches and keeps replicas busy."""

from serve_ext._decorators import batch, options
from serve_ext._registry import activate, deactivate, status

__all__ = ["activate", "batch", "deactivate", "options", "status"]

activate()
