"""Makes the reading's `Code` from one file that is not run, for the verdict that a deploy gives."""

import ast
import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence

from serve_ext._check.python.keys import known_as
from serve_ext._check.python.names import Names
from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading import allowed
from serve_ext._deploy.reading.code import (
    Code,
    Function,
    FunctionNode,
    Imported,
    NotPlain,
    OutOfSight,
    is_call_of,
    last_name,
    own_nodes,
    quoted,
)
from serve_ext._deploy.reading.verdict import Verdict, judge

_APPS = ("APIRouter", "FastAPI", "Starlette")
# Only a deploy can tell what these keywords bring.
_SURROUNDING = ("middleware", "route_class")


class FileReader:
    """Reads one deployment of a file. `is_own` says whether an import is of the same project."""

    def __init__(self, names: Names, file: str, is_own: Callable[[str], bool]) -> None:
        self._names, self._file, self._is_own = names, file, is_own
        self._functions: dict[ast.AST, Function] = {}

    def read(self, definition: ast.AST, callees: Mapping[int | str, str] | None) -> Verdict | None:
        """Judge whether a deployment is plain. Returns None if the answer lies in another file.

        `callees` is None where the deployments that it calls are defined in another file.
        """
        if callees is None and any(is_call_of(each, "remote") for each in ast.walk(definition)):
            return None
        callees = callees or {}
        try:
            if isinstance(definition, FunctionNode):
                # Its decorators have made it a deployment, and do nothing else.
                function = self._function(definition, own_decorators=False)
                return judge(Code(handlers=[function], callees=callees))
            if not isinstance(definition, ast.ClassDef):
                return None
            bases = self._names.with_its_bases(definition)
            classes = [self._members(each) for each in bases if each]
            return judge(Code(classes, list(self._routes(definition)), callees, None in bases))
        except NotPlain as refusal:
            return Verdict(refusal.obstacle, {})
        except OutOfSight:
            return None

    def _members(self, definition: ast.ClassDef) -> dict[str, Function | None]:
        members: dict[str, Function | None] = {}
        for node in own_nodes(definition):
            if isinstance(node, FunctionNode):
                function = members.setdefault(node.name, self._function(node))
                if function:
                    function.is_method = "staticmethod" not in map(last_name, node.decorator_list)
        return members

    def _function(self, node: FunctionNode, own_decorators: bool = True) -> Function:
        if node not in self._functions:
            decorators = map(self._names.follow, node.decorator_list)
            called = (each.func if isinstance(each, ast.Call) else each for each in decorators)
            is_batched = any(
                known_as(self._names, each) in ("serve.batch", "serve_ext.batch") for each in called
            )
            read = node if own_decorators else self._undecorated(node)
            is_async = isinstance(node, ast.AsyncFunctionDef)
            self._functions[node] = Function(
                node.name, self._file, lambda: read, self._look_up, is_async, is_batched=is_batched
            )
        return self._functions[node]

    def _undecorated(self, node: FunctionNode) -> FunctionNode:
        others = [
            each
            for each in node.decorator_list
            if known_as(self._names, getattr(each, "func", each))
            not in ("serve.deployment", "serve_ext.options")
        ]
        return type(node)(**{**vars(node), "decorator_list": others})

    def _look_up(self, names: Sequence[str]) -> Function | Imported | None:
        meaning = self._names.bound.get(names[0])
        if isinstance(meaning, str):
            dotted = ".".join((meaning, *names[1:]))
            return Imported.named(dotted, self._is_own(dotted))
        # A method of the same name is no rival, as a bare name never means one.
        found = [n for n in self._names.nodes[0].body if getattr(n, "name", None) == names[0]]  # type: ignore[attr-defined]
        if len(names) == len(found) == 1 and isinstance(found[0], FunctionNode):
            return self._function(found[0])
        if len(names) == 1 and isinstance(meaning, FunctionNode):
            return self._function(meaning)
        return Imported("builtins", names[0]) if hasattr(builtins, names[0]) else None

    # The app of `@serve.ingress`.

    def _routes(self, definition: ast.ClassDef) -> Iterator[Function]:
        for decorator in definition.decorator_list:
            if isinstance(decorator, ast.Call) and is_call_of(decorator, "ingress"):
                if not decorator.args:
                    raise self._refusal(
                        decorator, "its ASGI app is built only when a replica starts"
                    )
                yield from self._routes_of(decorator.args[0], set())

    def _routes_of(self, named: ast.AST, seen: set[ast.AST]) -> Iterator[Function]:
        app = self._names.follow(named)
        if isinstance(app, FunctionNode):
            raise self._refusal(app, "its ASGI app is a function, or is built by one")
        if app in seen or not (isinstance(app, ast.Call) and is_call_of(app, *_APPS)):
            raise OutOfSight
        self._require_nothing_around(app)
        for node in self._names.nodes:
            for call in getattr(node, "decorator_list", ()):
                if self._is_method_of(call, app) and isinstance(node, FunctionNode):
                    is_sync_handler = is_call_of(call, "exception_handler") and isinstance(
                        node, ast.FunctionDef
                    )
                    if not (is_sync_handler or is_call_of(call, "on_event")):
                        yield self._function(node)
            if isinstance(node, ast.Call) and self._is_method_of(node, app):
                self._require_nothing_around(node)
                if is_call_of(node, "include_router", "mount") and node.args:
                    yield from self._routes_of(node.args[-1], {app, *seen})

    def _is_method_of(self, call: ast.AST, app: ast.AST) -> bool:
        owner = getattr(getattr(call, "func", None), "value", None)
        return isinstance(owner, ast.Name) and self._names.follow(owner) is app

    def _require_nothing_around(self, call: ast.Call) -> None:
        if is_call_of(call, "add_middleware") and call.args:
            kind = Imported.named(self._names.dotted(call.args[0]) or "")
            if kind.package not in allowed.WEB_FRAMEWORKS or kind.name not in allowed.MIDDLEWARE:
                raise self._refusal(call, f"it has the middleware {quoted(call.args[0])}")
        for each in call.keywords:
            if each.arg == "dependencies" and getattr(each.value, "elts", True):
                raise self._refusal(each, f"a route has {quoted(each)}, which may hold something")
            if each.arg in _SURROUNDING:
                raise OutOfSight

    def _refusal(self, node: ast.AST, what: str) -> NotPlain:
        return NotPlain(Obstacle(what, self._file, getattr(node, "lineno", 0)))
