"""Finds the registered extensions, and applies each whole or not at all."""

import os
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from typing import Literal

from serve_ext import _imports, _log
from serve_ext._hooks import Extension, Mismatch

_GROUP = "serve_ext.extensions"
_SWITCH = "SERVE_EXT_DISABLE"


@dataclass(frozen=True)
class Status:
    """Whether one extension is active in this process, and why."""

    state: Literal["active", "disabled", "unsupported"]
    reason: str


_lock = threading.RLock()
_statuses: dict[str, Status] = {}
_undo: dict[str, ExitStack] = {}


def status() -> dict[str, Status]:
    """For each extension in this process: its `state`, and the `reason` for it."""
    return dict(_statuses)


def active_names() -> list[str]:
    return list(_undo)


def activate() -> None:
    """Apply every extension that is not switched off. `import serve_ext` calls this."""
    with _lock:
        points = {point.name: point for point in entry_points(group=_GROUP)}
        if not points:
            _log.warn_once("no extensions are registered, so Serve stays stock. Install with pip.")
        switched_off = _switched_off(set(points))
        visited: set[str] = set()

        def visit(name: str) -> bool:
            if name in points and name not in visited and name not in _undo:
                visited.add(name)
                _statuses[name] = start(points[name])
            return name in _undo

        def start(point: EntryPoint) -> Status:
            if point.name in switched_off:
                return Status("disabled", f"{_SWITCH}={os.environ[_SWITCH]}")
            if _imports.after_import_of(point, activate):
                return Status("disabled", f"{point.module} is still being imported")
            try:
                extension = _imports.load(point)
                for name in extension.requires:
                    if not visit(name):
                        state = _statuses[name].state if name in _statuses else "unsupported"
                        return Status(state, f"needs the {name} extension, which is {state}")
                _undo[point.name] = _apply(extension)
            except Exception as error:
                why = str(error) if isinstance(error, Mismatch) else f"failed to load: {error!r}"
                reason = f"{why} (Ray {_ray_version()})"
                _log.warn_once(
                    f"the {point.name} extension is off, and Serve stays stock: {reason}"
                )
                return Status("unsupported", reason)
            return Status("active", f"hooks applied to Ray {_ray_version()}")

        for name in points:
            visit(name)


def deactivate() -> None:
    """Remove every hook from this process. Apps that are deployed already keep the plugin."""
    with _lock:
        while _undo:
            name, undo = _undo.popitem()
            with _log.contained(f"deactivating {name}"):
                undo.close()
            _statuses[name] = Status("disabled", "serve_ext.deactivate() was called")


def _apply(extension: Extension) -> ExitStack:
    for target in (*extension.needs, *(hook.target for hook in extension.hooks)):
        target.resolve()
    with ExitStack() as undo:
        if extension.on_deactivate:
            undo.callback(extension.on_deactivate)
        for hook in extension.hooks:
            undo.callback(hook.apply())
        return undo.pop_all()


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
