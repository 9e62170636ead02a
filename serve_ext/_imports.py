"""What this process's imports tell us: which are under way, and whether the user imported us."""

import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint
from typing import Any

_PACKAGE = "serve_ext"

# The modules that came in with extensions. Their imports of us are not the user's.
_brought_by_extensions: set[str] = set()


def load(point: EntryPoint) -> Any:
    before = set(sys.modules)
    try:
        return point.load()
    finally:
        _brought_by_extensions.update(sys.modules.keys() - before)


def after_import_of(point: EntryPoint, action: Callable[[], None]) -> bool:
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


def asked_for() -> bool:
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
