"""Finds the registered extensions, and applies each whole or not at all."""

import graphlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from typing import Any, Literal

from serve_ext import _log
from serve_ext._hooks import Extension, Hook, Mismatch

_PACKAGE = "serve_ext"
_GROUP = "serve_ext.extensions"
_SWITCH = "SERVE_EXT_DISABLE"


@dataclass(frozen=True)
class Status:
    """Whether one extension is active in this process, and why."""

    state: Literal["active", "disabled", "unsupported"]
    reason: str


# The active extensions' names. Each change makes a new set, so a cache can compare by identity.
active: frozenset[str] = frozenset()

_lock = threading.RLock()
_statuses: dict[str, Status] = {}
_undo: dict[str, ExitStack] = {}
# Extensions that need the same function of Ray's share one hook on it.
_applied: list[Hook] = []
# The modules that came in with extensions. Their imports of us are not the user's.
_brought_by_extensions: set[str] = set()


def status() -> dict[str, Status]:
    """For each extension in this process: its `state`, and the `reason` for it."""
    return dict(_statuses)


def activate() -> None:
    """Apply every extension that is not switched off. `import serve_ext` calls this."""
    global active
    with _lock:
        points = {point.name: point for point in entry_points(group=_GROUP)}
        if not points:
            _log.warn_once("no extensions are registered, so Serve stays stock. Install with pip.")
        switched_off, loaded = _switched_off(set(points)), {}
        for name, point in points.items():
            if name in _undo:
                continue
            if name in switched_off:
                _statuses[name] = Status("disabled", f"{_SWITCH}={os.environ[_SWITCH]}")
            elif _after_import_of(point, activate):
                _statuses[name] = Status("disabled", f"{point.module} is still being imported")
            elif extension := _load(point):
                loaded[name] = extension
        for name in _required_first(loaded):
            _statuses[name] = _start(name, loaded[name])
        if active != _undo.keys():
            active = frozenset(_undo)


def deactivate() -> None:
    """Remove every hook from this process. Apps that are deployed already keep the plugin."""
    global active
    with _lock:
        active = frozenset()
        while _undo:
            name, undo = _undo.popitem()
            with _log.contained(f"deactivating {name}"):
                undo.close()
            _statuses[name] = Status("disabled", "serve_ext.deactivate() was called")


def is_asked_for() -> bool:
    """Whether the user's code imported the plugin here, and not only a loader.

    Ray reuses workers. One that has merely called our app may go on to build someone else's.
    """
    package = sys.modules.get(_PACKAGE)
    if not getattr(package, "_imported_by_loader", False):
        return True
    ours = {id(package), *(id(getattr(package, name)) for name in vars(package)["__all__"])}
    return any(
        id(value) in ours
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != _PACKAGE and name not in _brought_by_extensions
        for value in list(getattr(module, "__dict__", {}).values())
    )


def _load(point: EntryPoint) -> Extension | None:
    before = set(sys.modules)
    try:
        extension = point.load()
        if not isinstance(extension, Extension):
            raise TypeError(f"{point.value} is not an Extension")
    except Exception as error:
        _statuses[point.name] = _unsupported(point.name, error)
        return None
    finally:
        _brought_by_extensions.update(sys.modules.keys() - before)
    return extension


def _required_first(loaded: dict[str, Extension]) -> list[str]:
    requirements = {name: extension.requires for name, extension in loaded.items()}
    try:
        order = list(graphlib.TopologicalSorter(requirements).static_order())
    except graphlib.CycleError as error:
        # Each of these then finds another missing.
        circle = set(error.args[1])
        return [*_required_first({n: loaded[n] for n in loaded if n not in circle}), *circle]
    return [name for name in order if name in loaded]


def _start(name: str, extension: Extension) -> Status:
    for required in extension.requires:
        if required not in _undo:
            state = _statuses[required].state if required in _statuses else "unsupported"
            return Status(state, f"needs the {required} extension, which is {state}")
    try:
        _undo[name] = _apply(extension)
    except Exception as error:
        return _unsupported(name, error)
    reason = f"hooks applied to Ray {_ray_version()}"
    return Status("active", f"{reason}. {extension.remark}" if extension.remark else reason)


def _apply(extension: Extension) -> ExitStack:
    for target in (*extension.needs, *(hook.target for hook in extension.hooks)):
        target.resolve()
    with ExitStack() as undo:
        if extension.on_deactivate:
            undo.callback(extension.on_deactivate)
        for hook in extension.hooks:
            if hook not in _applied:
                undo.callback(hook.apply())
                _applied.append(hook)
                undo.callback(_applied.remove, hook)
        return undo.pop_all()


def _unsupported(name: str, error: Exception) -> Status:
    why = str(error) if isinstance(error, Mismatch) else f"failed to load: {error!r}"
    reason = f"{why} (Ray {_ray_version()})"
    _log.warn_once(f"the {name} extension is off, and Serve stays stock: {reason}")
    return Status("unsupported", reason)


def _after_import_of(point: EntryPoint, action: Callable[[], None]) -> bool:
    """If the extension's own package is what imports us, run `action` once that import ends.

    Until then its modules are half made. False if there is nothing to wait for.
    """
    package = point.module.partition(".")[0]
    specs: list[Any] = [
        getattr(module, "__spec__", None)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package != _PACKAGE
    ]
    spec = next((each for each in specs if getattr(each, "_initializing", False)), None)
    if spec is None:
        return False
    kind = type(spec)

    def notice_the_end(self: Any, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = kind
            action()

    # Python has no hook for an import that has begun. Clearing this flag is its last step.
    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": notice_the_end})
    return True


def _switched_off(names: set[str]) -> set[str]:
    words = {word.strip().lower() for word in os.environ.get(_SWITCH, "").split(",")}
    if words & {"1", "true", "yes", "all"}:
        return names
    for word in sorted(words - names - {"", "0", "false", "no"}):
        _log.warn_once(f"{_SWITCH} names {word!r}. Use 1, or some of: {', '.join(sorted(names))}.")
    return words


def _ray_version() -> str:
    try:
        return version("ray")
    except PackageNotFoundError:
        return "not installed"
