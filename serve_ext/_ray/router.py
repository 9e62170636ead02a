"""The routers of this process, as the doctor and other features see them.

FROZEN: a doctor of any release finds `snapshot` here, through `sys.modules`.
"""

from collections.abc import Callable
from typing import Any

# On a request router. Routing puts a function there, and admission calls it with True or False.
KEEP_HEADROOM = "_serve_ext_keep_headroom"
# On a request router. Routing puts a function there: how many requests the replicas admit in all.
ADMITS = "_serve_ext_admits"
# Routing adds its own when it is loaded.
sources: list[Callable[[], list[dict[str, Any]]]] = []


def snapshot() -> list[dict[str, Any]]:
    return [entry for source in sources for entry in source()]


def defined_by(router: Any, method: str) -> str:
    # By name: a class that was pickled by value fails `isinstance`.
    return next(cls.__name__ for cls in type(router).__mro__ if method in vars(cls))
