"""The marks on a deployment's config, and the pickles that carry the plugin between processes.

The controller checkpoints all of this (format 1), so later releases must go on reading these
strings, and must keep `Marker` in this module. `_stored.py` lists every stored name.
"""

import json
import operator
import pickle
from collections.abc import Iterable
from typing import Any

_PREFIX = "serve_ext:1:"

# Source text, not a function: it names no module that could be missing, and any Python runs it.
# Only Ray workers import, so that a driver is activated by its own import alone.
_LOAD = """\
try:
    import sys
    worker = sys.modules["ray._private.worker"]
    if "serve_ext" not in sys.modules and worker.global_worker.mode == worker.WORKER_MODE:
        import serve_ext
        serve_ext._imported_by_loader = True
    if isinstance(value, str):
        value = sys.modules["serve_ext._ray.marker"].Marker(value)
except Exception:
    pass
"""
_EVALUATE = "(exec(load, scope), scope['value'])[1]"


class Call:
    """An object that unpickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _loader(value: str | None) -> Call:
    return Call(eval, _EVALUATE, {"load": _LOAD, "scope": {"value": value}})


class Marker(str):
    """A mark that imports the plugin where it is unpickled, or else arrives as a plain string."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _loader(str(self)).__reduce__()

    def __deepcopy__(self, memo: Any) -> "Marker":
        return self


def with_loader(pickled: bytes) -> bytes:
    """A pickle of the same value that tries to import the plugin first."""
    in_order = (_loader(None), Call(pickle.loads, pickled))
    return pickle.dumps(Call(operator.getitem, in_order, 1), protocol=4)


def mark(config: Any, extensions: Iterable[str]) -> None:
    # This set is the one part of a config that survives YAML overrides and restarts nothing.
    config.user_configured_option_names.update(_PREFIX + name for name in extensions)


def is_marked(config: Any, extension: str = "propagation") -> bool:
    return config is not None and _PREFIX + extension in config.user_configured_option_names


def arm(config: Any) -> None:
    """Make the config import the plugin in each process that unpickles it."""
    text = _PREFIX + "propagation"
    config.user_configured_option_names.discard(text)
    config.user_configured_option_names.add(Marker(text))


def write_note(config: Any, note: dict[str, Any], kind: str = "note") -> None:
    """Keep what the code says and YAML would not: by default, what the build found out."""
    names, prefix = config.user_configured_option_names, f"{_PREFIX}{kind}:"
    names.difference_update([name for name in names if name.startswith(prefix)])
    names.add(prefix + json.dumps(note, sort_keys=True))


def read_note(config: Any, kind: str = "note") -> dict[str, Any]:
    prefix = f"{_PREFIX}{kind}:"
    for name in config.user_configured_option_names:
        if name.startswith(prefix):
            return dict(json.loads(name.removeprefix(prefix)))
    return {}


def has_users_limit(config: Any) -> bool:
    return "max_ongoing_requests" in config.user_configured_option_names
