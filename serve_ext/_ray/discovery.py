"""Reads a deployment's code, without running it, for batched functions and sync handlers."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from serve_ext._policy.limits import BatchShape

# On Ray's settings holder: the arguments that only `serve_ext.batch` takes.
EXTRAS = "_serve_ext_extras"

_MOST_VISITS = 5000
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Methods that Serve itself calls, outside the limit.
_LIFECYCLE = {
    "check_health",
    "reconfigure",
    "record_autoscaling_stats",
    "record_replica_metadata",
    "record_routing_stats",
}


def holder_of(function: Any) -> Any:
    """The object in which Ray keeps a batched function's settings, or None."""
    setter = vars(function).get("set_max_batch_size")
    holder = getattr(setter, "__self__", None)
    return holder if hasattr(holder, "handle_batch_func") else None


def shape_of(holder: Any) -> BatchShape:
    return BatchShape(
        name=getattr(holder.handle_batch_func, "__name__", "unknown"),
        size=int(holder.max_batch_size),
        concurrent=int(holder.max_concurrent_batches),
        counts_requests=holder.batch_size_fn is None,
    )


def batch_holders(definition: Any) -> list[Any]:
    """Of the deployment's methods and routes, and of the functions that these refer to."""
    package = getattr(definition, "__module__", "").partition(".")[0]
    if inspect.isclass(definition):
        pending = [*_methods(definition).values(), *_overridden_but_called(definition)]
        pending += _endpoints(definition)
    else:
        pending = [definition]
    seen: set[int] = set()
    holders: dict[int, Any] = {}
    while pending and len(seen) < _MOST_VISITS:
        function = _plain(pending.pop(0))
        if function is None or id(function) in seen:
            continue
        seen.add(id(function))
        if holder := holder_of(function):
            holders[id(holder)] = holder
            pending.append(holder.handle_batch_func)
            continue
        pending += _closure(function).values()
        in_library = function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
        if not in_library or (function.__module__ or "").partition(".")[0] == package:
            pending += _globals_used(function)
    return list(holders.values())


def sync_handlers(definition: Any, is_ingress: bool) -> tuple[str, ...]:
    if not inspect.isclass(definition):
        handlers = [definition]
    elif is_ingress and _is_asgi(definition):
        handlers = _endpoints(definition)
    else:
        methods = _methods(definition)
        # A public method that the class calls itself is taken for a helper.
        helpers = {name for method in methods.values() for name in _names(method.__code__)}
        public = [
            method
            for name, method in methods.items()
            if not name.startswith("_") and name not in helpers | _LIFECYCLE
        ]
        entry = [methods["__call__"]] if "__call__" in methods else []
        handlers = entry if is_ingress and entry else entry + public
    return tuple(
        getattr(handler, "__name__", "a handler") for handler in handlers if not _is_async(handler)
    )


def _is_async(handler: Any) -> bool:
    return any(
        inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)
        for layer in (handler, inspect.unwrap(handler))
    )


def _plain(value: Any) -> FunctionType | None:
    # By type, as `isinstance` would wake lazy proxies among the user's globals.
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return _plain(value.__func__)
    if kind is partial:
        return _plain(value.func)
    if kind.__name__.endswith("FunctionWrapper"):
        return _plain(value.__wrapped__)
    return value if kind is FunctionType else None


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__[:-1] if base.__name__ != "ASGIAppReplicaWrapper"]


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {
        name: value for base in _own_classes(cls)[::-1] for name, value in vars(base).items()
    }
    return {name: method for name, value in members.items() if (method := _plain(value))}


def _overridden_but_called(cls: type) -> Iterator[Any]:
    for name, method in _methods(cls).items():
        if {"super", name} <= _names(inspect.unwrap(method).__code__):
            yield from (vars(base)[name] for base in _own_classes(cls) if name in vars(base))


def _is_asgi(cls: type) -> bool:
    return any(base.__name__ == "ASGIAppReplicaWrapper" for base in cls.__mro__)


def _endpoints(cls: type) -> list[Any]:
    """The route handlers of `@serve.ingress`, which keeps its app in a constructor's closure."""
    if not _is_asgi(cls):
        return []
    constructors = filter(None, (_plain(vars(base).get("__init__")) for base in cls.__mro__))
    routes = [_closure(constructor).get("frozen_app_or_func") for constructor in constructors]
    endpoints = []
    while routes:
        route = routes.pop()
        routes += getattr(getattr(route, "original_router", route), "routes", ())
        if endpoint := getattr(route, "endpoint", None):
            endpoints.append(endpoint)
    return endpoints


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _globals_used(function: FunctionType) -> Iterator[Any]:
    names = sorted(_names(function.__code__))
    # An import inside the function names its module in the same way.
    values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    modules = [value for value in values if type(value) is ModuleType]
    yield from values
    for module in modules:
        members = [vars(module).get(name) for name in names]
        modules += [each for each in members if type(each) is ModuleType and each not in modules]
        yield from members
