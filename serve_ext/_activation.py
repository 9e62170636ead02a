"""Finds the registered extensions, and applies each of their parts whole or not at all."""

import graphlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from typing import Any, Literal, NamedTuple

from serve_ext import _log
from serve_ext._hooks import Extension, Hook, Mismatch, Part

_PACKAGE = "serve_ext"
_GROUP = "serve_ext.extensions"
_SWITCH = "SERVE_EXT_DISABLE"


@dataclass(frozen=True)
class Status:
    """Whether one extension is active in this process, and why."""

    state: Literal["active", "disabled", "unsupported"]
    reason: str


class SteppedAside(NamedTuple):
    """Why an extension or a part is off, and what users lose by that."""

    name: str
    cause: str
    cost: str

    def __str__(self) -> str:
        return f"{self.name} is off, as it {self.cause}. {self.cost}"


# The active extensions' names. Each change makes a new set, so a cache can compare by identity.
active: frozenset[str] = frozenset()
# For each of those: the names of its parts that are on.
parts: dict[str, frozenset[str]] = {}
# The extensions and parts that cannot be used with this Ray, by name.
stepped_aside: dict[str, SteppedAside] = {}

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


def is_on(part: str) -> bool:
    return any(part in parts.get(name, ()) for name in active)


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
        parts.clear()
        stepped_aside.clear()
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
        undo = _apply(extension)
    except Exception as error:
        return _unsupported(name, error, extension.cost)
    stepped_aside.pop(name, None)
    undo.push(_apply_parts(name, extension))
    _undo[name] = undo
    off = [
        str(stepped_aside[each.name]) for each in extension.parts if each.name not in parts[name]
    ]
    remarks = [each[0].upper() + each[1:] for each in off] + [extension.remark] * bool(
        extension.remark
    )
    reason = f"hooks applied to Ray {_ray_version()}"
    return Status("active", f"{reason}. {' '.join(remarks)}" if remarks else reason)


def _apply_parts(name: str, extension: Extension) -> ExitStack:
    undo = ExitStack()
    # For each part that is off by its own fault: itself, and the parts that it takes with it.
    lost: dict[str, list[SteppedAside]] = {}
    for part in extension.parts:
        stepped_aside.pop(part.name, None)
        missing = next((each for each in part.requires if each in stepped_aside), None)
        try:
            if not missing:
                undo.push(_apply(part))
                continue
            cause = f"needs {missing}"
        except Exception as error:
            cause = _cause(error)
        entry = stepped_aside[part.name] = SteppedAside(part.name, cause, part.cost)
        groups = (group for group in lost.values() if any(each.name == missing for each in group))
        (next(groups, None) or lost.setdefault(part.name, [])).append(entry)
    for first, *others in lost.values():
        also = "".join(f" So is {each.name}. {each.cost}" for each in others)
        _log.warn_once(f"on Ray {_ray_version()}, {first}{also}")
    parts[name] = frozenset(each.name for each in extension.parts) - stepped_aside.keys()
    return undo


def _apply(hooked: Extension | Part) -> ExitStack:
    # Parts share targets and hooks, and a hook that is applied has been checked already.
    unchecked = (hook.target for hook in hooked.hooks if hook not in _applied)
    for target in dict.fromkeys((*hooked.needs, *unchecked)):
        target.resolve()
    with ExitStack() as undo:
        if isinstance(hooked, Extension) and hooked.on_deactivate:
            undo.callback(hooked.on_deactivate)
        for hook in hooked.hooks:
            if hook not in _applied:
                undo.callback(hook.apply())
                _applied.append(hook)
                undo.callback(_applied.remove, hook)
        return undo.pop_all()


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Mismatch) else f"failed to load: {error!r}"


def _unsupported(name: str, error: Exception, cost: str = "") -> Status:
    cost = cost or "Serve stays stock there."
    entry = stepped_aside[name] = SteppedAside(f"the {name} extension", _cause(error), cost)
    _log.warn_once(f"on Ray {_ray_version()}, {entry}")
    return Status("unsupported", f"{entry.cause} (Ray {_ray_version()}). {cost}")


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
