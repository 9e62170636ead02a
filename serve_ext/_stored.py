"""Every name that users hold in YAML, in pickles or in Serve's checkpoint. None may change.

Earlier releases pickled functions under the names of their private modules. Those names are given
back here, so that the code itself is free to move. New pickles hold only public names.

The stored strings are defined beside their readers:

- `serve_ext`, the key of the options, in `_core/settings.py`;
- the marks `serve_ext:1:<extension>`, `serve_ext:1:note:` and `serve_ext:1:options:`, and the two
  names that a loader uses, `_imported_by_loader` and `Marker`, in `_ray/marker.py`;
- the attribute `_serve_ext_batch` on a batched function's settings, and the read-only
  `_serve_ext_extras` and `_serve_ext_later_extras`, in `_batching/wrappers.py`;
- the attribute `_serve_ext_dropped` on a section of a config, in `_ray/ignored_keys.py`;
- a deployment's ledger of trials in Ray's key-value store, in `_ray/ledger.py`.
"""

import sys
from types import ModuleType
from typing import Any

from serve_ext import _activation, _api
from serve_ext._batching import threads, wrappers
from serve_ext._core.settings import OptionsError

# By module. `_batching.keys`, `_hooks` and `_log` still have the names that were pickled.
_PICKLED: dict[str, dict[str, Any]] = {
    "_decorators": {
        "batch": _api.batch,
        "options": _api.options,
        "_set_concurrency": wrappers.set_concurrency,
    },
    "_registry": {
        "Status": _activation.Status,
        "activate": _activation.activate,
        "deactivate": _activation.deactivate,
        "status": _activation.status,
    },
    "_request": {"request": _api.request, "time_left": _api.time_left},
    "_map": {"map": _api.map},
    "_options": {"OptionsError": OptionsError},
    "_batching.threads": {
        "call": lambda holder, work: threads.of(holder).call(work, holder.max_concurrent_batches),
        "iterate": lambda holder, chunks: threads.of(holder).iterate(
            chunks, holder.max_concurrent_batches
        ),
    },
}


def restore_pickled_names() -> None:
    for name, members in _PICKLED.items():
        module = f"serve_ext.{name}"
        vars(sys.modules.setdefault(module, ModuleType(module))).update(members)
