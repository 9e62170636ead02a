"""What runs around the routes of a live `@serve.ingress` app, which may hold things too."""

import inspect
from collections.abc import Iterator
from typing import Any

from serve_ext._deploy import discovery
from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading.allowed import MIDDLEWARE, WEB_FRAMEWORKS
from serve_ext._deploy.reading.code import NotPlain

_ROUTES, _ROUTERS = ("APIRoute", "Route"), ("APIRouter", "FastAPI", "Router", "Starlette")


def plain_endpoints(cls: type) -> list[Any]:
    """The app's own functions that a request can reach, if nothing else of the app's is around."""
    if not discovery.is_asgi(cls):
        return []
    if hasattr(cls, "__serve_build_asgi_app__"):
        raise NotPlain(Obstacle("its ASGI app is built only when a replica starts"))
    endpoints = (each for app in discovery.asgi_apps(cls) or [None] for each in _endpoints(app))
    return [each for each in endpoints if not _is_stock(each)]


def _endpoints(part: Any) -> Iterator[Any]:
    """`part` is an app, a router or a route."""
    kind = type(part).__name__ if _is_stock(type(part)) else None
    if inspect.isfunction(part) or part is None:
        raise _refusal("its ASGI app is a function, or is built by one", part)
    for layer in getattr(part, "user_middleware", ()):
        if not (_is_stock(layer.cls) and layer.cls.__name__ in MIDDLEWARE):
            named = layer.kwargs.get("dispatch", layer.cls)
            raise _refusal(f"it has the middleware `{_name(named)}`", named)
    for holder in part, getattr(part, "include_context", None), getattr(part, "dependant", None):
        for dependency in getattr(holder, "dependencies", ()):
            provider = getattr(dependency, "call", None) or dependency.dependency
            # Ray gives each method its `self` in this way.
            if not str(getattr(provider, "__module__", "")).startswith("ray.serve."):
                what = f"a route depends on `{_name(provider)}`, which may hold something"
                raise _refusal(what, getattr(part, "endpoint", provider))
    if kind in _ROUTES:
        if getattr(getattr(part, "dependant", None), "background_tasks_param_name", None):
            raise _refusal(f"{_name(part.endpoint)} has background tasks", part.endpoint)
        yield part.endpoint
    elif kind in _ROUTERS:
        handlers = getattr(part, "exception_handlers", {}).values()
        yield from filter(inspect.iscoroutinefunction, handlers)
        for each in [part.router] if hasattr(part, "router") else part.routes:
            yield from _endpoints(each)
    elif kind in ("Mount", "_IncludedRouter"):
        yield from _endpoints(getattr(part, "original_router", None) or part.app)
    else:
        what = f"it serves a `{type(part).__name__}`"
        raise _refusal(what, getattr(part, "endpoint", type(part)))


def _is_stock(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in WEB_FRAMEWORKS


def _name(definition: Any) -> str:
    return str(getattr(definition, "__name__", type(definition).__name__))


def _refusal(what: str, definition: Any) -> NotPlain:
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    code = next((each.__code__ for each in members if inspect.isfunction(each)), None)
    if code is None or _is_stock(definition):
        return NotPlain(Obstacle(what))
    return NotPlain(Obstacle(what, code.co_filename, code.co_firstlineno))
