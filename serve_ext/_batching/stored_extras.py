"""The settings that only `serve_ext.batch` takes, as they are pickled with the user's class.

STORED FORMAT. They are plain dicts on Ray's settings holder, and another release may read them.
"""

from typing import Any

from serve_ext import _log
from serve_ext._batching.policy.settings import Extras

_FORMAT_1 = "_serve_ext_extras"
_FORMAT_1_KEYS = ("length_fn", "isolate_errors")
# The first release gives up its queue if it finds any other key above, so newer ones go here.
_LATER = "_serve_ext_later_extras"


def store(holder: Any, extras: Extras) -> None:
    values, defaults = extras._asdict(), Extras()._asdict()
    vars(holder)[_FORMAT_1] = {key: values.pop(key) for key in _FORMAT_1_KEYS}
    vars(holder)[_LATER] = {key: value for key, value in values.items() if value != defaults[key]}


def is_stock(holder: Any) -> bool:
    """Whether the function is under `@serve.batch`."""
    return _FORMAT_1 not in vars(holder)


def overlaps(holder: Any) -> bool:
    return bool(vars(holder).get(_LATER, {}).get("overlap"))


def load(holder: Any, function_name: str) -> Extras | None:
    if is_stock(holder):
        return None
    stored = {**vars(holder)[_FORMAT_1], **vars(holder).get(_LATER, {})}
    if unknown := sorted(stored.keys() - Extras._fields):
        _log.warn_once(
            f"{function_name}: this release does not know the batch settings {', '.join(unknown)}. "
            "The others apply. Upgrade serve_ext on this node."
        )
    return Extras(**{key: stored[key] for key in Extras._fields if key in stored})
