"""Import this where a Ray Serve app is built: it fills batches and keeps replicas busy."""

from serve_ext import extension
from serve_ext._decorators import batch, options
from serve_ext._map import map
from serve_ext._options import OptionsError
from serve_ext._registry import Status, activate, deactivate, status
from serve_ext._request import request, time_left

__all__ = [
    "OptionsError",
    "Status",
    "activate",
    "batch",
    "deactivate",
    "extension",
    "map",
    "options",
    "request",
    "status",
    "time_left",
]

activate()
