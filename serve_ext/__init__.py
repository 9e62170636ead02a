"""Import this where a Ray Serve app is built: it fills batches and keeps replicas busy."""

from serve_ext import _stored, extension
from serve_ext._activation import Status, activate, deactivate, status
from serve_ext._api import batch, gathered, map, options, request, time_left, warm_up
from serve_ext._core.settings import OptionsError

__all__ = [
    "OptionsError",
    "Status",
    "activate",
    "batch",
    "deactivate",
    "extension",
    "gathered",
    "map",
    "options",
    "request",
    "status",
    "time_left",
    "warm_up",
]

# A pickle names a function by its module, and only these two are sure to stay.
for _module, _names in (globals(), __all__), (vars(extension), extension.__all__):
    for _public in filter(callable, (_module[_name] for _name in _names)):
        _public.__module__ = _module["__name__"]

_stored.restore_pickled_names()
activate()
