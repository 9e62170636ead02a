"""Reads a deployment's code, without running it, to find its batched functions."""

import inspect
import math
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from serve_ext._deploy.bytecode import Reference, references
from serve_ext._deploy.limits import BatchShape, ceiling_of

# The code of the wrappers that `serve.batch` and `serve_ext.batch` put around a function.
_BATCH_WRAPPERS = ("ray/serve/batching.py", "_batching/wrappers.py", "_batching/shapes.py")
_MOST_VISITS = 5000
_ASGI_BASE = "ASGIAppReplicaWrapper"
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def holder_of(function: Any) -> Any:
    """The object in which Ray keeps the settings of a batched function or method, or None."""
    function = function.__func__ if inspect.ismethod(function) else function
    setter = vars(function).get("set_max_batch_size") if inspect.isfunction(function) else None
    holder = getattr(setter, "__self__", None)
    return holder if hasattr(holder, "handle_batch_func") else None


def is_a_batch_wrapper(value: Any) -> bool:
    """By its code, as `functools.wraps` gives any decorator the attributes of what it wraps."""
    path = value.__code__.co_filename if type(value) is FunctionType else ""
    return path.replace("\\", "/").endswith(_BATCH_WRAPPERS)


def streams(holder: Any) -> bool:
    return inspect.isasyncgenfunction(holder.handle_batch_func)


def shape_of(holder: Any) -> BatchShape:
    return BatchShape(
        name=getattr(holder.handle_batch_func, "__name__", "unknown"),
        size=ceiling_of(holder.max_batch_size, holder.batch_size_fn is None),
        concurrent=int(holder.max_concurrent_batches),
        counts_requests=holder.batch_size_fn is None,
    )


def batch_holders(definition: Any) -> list[Any]:
    holders = filter(None, map(holder_of, _reachable(definition, with_objects=True)))
    return list({id(holder): holder for holder in holders}.values())


def model_loaders(definition: Any) -> dict[FunctionType, float]:
    """Each function under `@serve.multiplexed`, and how many of its models a replica keeps.

    Ray has that number only in its decorator's closure.
    """
    given = {f: closure(f).get("max_num_models_per_replica") for f in _reachable(definition)}
    return {f: most if most > 0 else math.inf for f, most in given.items() if type(most) is int}


def why_no_preload(definition: Any, models: int) -> str | None:
    """What keeps `models.preload` from loading so many models, if anything."""
    if len(loaders := model_loaders(definition)) != 1:
        found = f"{len(loaders)} were found in its code. Load the models in __init__ instead."
        return f"models.preload needs one function under @serve.multiplexed, and {found}"
    if models > (most := min(loaders.values())):
        return f"models.preload has {models} ids. Raise max_num_models_per_replica from {most}."
    return None


def maps_lists(definition: Any) -> bool:
    """Whether its code refers to `serve_ext.map`."""
    return any(
        (each.__module__, each.__name__) == ("serve_ext", "map") for each in _reachable(definition)
    )


def _reachable(definition: Any, with_objects: bool = False) -> Iterator[FunctionType]:
    """The deployment's methods and routes, and the functions that these refer to.

    `with_objects` adds the methods of the user's classes that they name, or have an object of.
    """
    package = getattr(definition, "__module__", "").partition(".")[0]
    if inspect.isclass(definition):
        pending = [*_methods(definition).values(), *_overridden_but_called(definition)]
        pending += _endpoints(definition)
    else:
        pending = [definition]
    seen: set[int] = set()
    while pending and len(seen) < _MOST_VISITS:
        function = _plain(value := pending.pop(0))
        if function is None:
            kind: Any = value if issubclass(type(value), type) else type(value)
            if with_objects and id(kind) not in seen and not is_asgi(kind):
                seen.add(id(kind))
                pending += (each for each in _methods(kind).values() if _is_the_users(each))
            continue
        if id(function) in seen:
            continue
        seen.add(id(function))
        yield function
        if holder := holder_of(function):
            pending.append(holder.handle_batch_func)
            continue
        pending += closure(function).values()
        in_library = function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
        if not in_library or (function.__module__ or "").partition(".")[0] == package:
            pending += [_value(function, each) for each in references(function.__code__)]


def _is_the_users(method: FunctionType) -> bool:
    holder = holder_of(method)
    code = _own_code(_plain(holder.handle_batch_func) or method if holder else method)
    return not code.co_filename.startswith((*_LIBRARY_FOLDERS, _OUR_FOLDER, "<frozen"))


def _own_code(method: FunctionType) -> CodeType:
    """The code that its author wrote, beneath any decorators."""
    return (_plain(inspect.unwrap(method)) or method).__code__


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


def own_classes(cls: type) -> list[type]:
    """The class and its bases, without the two that `@serve.ingress` adds."""
    return [
        base
        for base in cls.__mro__[:-1]
        if _ASGI_BASE not in (each.__name__ for each in (base, *base.__bases__))
    ]


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: value for base in own_classes(cls)[::-1] for name, value in vars(base).items()}
    return {name: method for name, value in members.items() if (method := _plain(value))}


def _overridden_but_called(cls: type) -> Iterator[Any]:
    for method in _methods(cls).values():
        for scope, _, attributes in references(_own_code(method)):
            if scope == "super" and attributes:
                yield from (vars(base).get(attributes[0]) for base in own_classes(cls))


def is_asgi(cls: type) -> bool:
    return any(base.__name__ == _ASGI_BASE for base in cls.__mro__)


def asgi_apps(cls: type) -> list[Any]:
    """`@serve.ingress` keeps its app in a constructor's closure."""
    constructors = filter(None, (_plain(vars(base).get("__init__")) for base in cls.__mro__))
    apps = (closure(constructor).get("frozen_app_or_func") for constructor in constructors)
    return [app for app in apps if app is not None]


def _endpoints(cls: type) -> list[Any]:
    routes = asgi_apps(cls)
    endpoints = []
    while routes:
        route = routes.pop()
        routes += getattr(getattr(route, "original_router", route), "routes", ())
        if endpoint := getattr(route, "endpoint", None):
            endpoints.append(endpoint)
    return endpoints


def closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            values[name] = cell.cell_contents
    return values


def _value(function: FunctionType, reference: Reference) -> Any:
    """What the reference leads to, as far as it passes through modules. No user's code runs."""
    scope, name, attributes = reference
    value = None
    if scope == "global":
        value = function.__globals__.get(name)
    elif scope == "local" and attributes:
        value = closure(function).get(name)
    elif scope == "import":
        with suppress(ImportError):
            value = sys.modules.get(resolve_name(name, function.__globals__.get("__package__")))
    for attribute in attributes:
        if type(value) is ModuleType:
            value = vars(value).get(attribute)
    return value
