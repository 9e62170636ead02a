"""Makes the reading's `Code` from a deployment's class or function. None of the app's code runs."""

import ast
import builtins
import inspect
import linecache
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from serve_ext._deploy import discovery
from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading import asgi
from serve_ext._deploy.reading.code import Code, Function, FunctionNode, Imported, NotPlain
from serve_ext._deploy.reading.verdict import Verdict, judge


def read(definition: Any, callees: Mapping[int | str, str | None]) -> Verdict:
    """Judge whether a deployment is plain. `callees` names the deployments given to `bind`."""
    functions = _Functions()
    try:
        if not inspect.isclass(definition):
            return judge(Code(handlers=[functions.required(definition)], callees=callees))
        classes = [functions.members(each) for each in discovery.own_classes(definition)]
        routes = [
            functions.required(each, is_method=hasattr(each, "_serve_cls"))
            for each in asgi.plain_endpoints(definition)
        ]
        return judge(Code(classes, routes, callees))
    except NotPlain as refusal:
        return Verdict(refusal.obstacle, {})


class _Functions:
    """Gives the same `Function` for the same object."""

    def __init__(self) -> None:
        self._made: dict[int, Function] = {}

    def members(self, cls: type) -> dict[str, Function | None]:
        found: dict[str, Function | None] = {}
        for name, member in vars(cls).items():
            is_static = type(member) is staticmethod
            inner = member.__func__ if is_static or type(member) is classmethod else member
            make = self.required if name == "__call__" else self.of
            found[name] = make(inner, is_method=not is_static)
        return found

    def required(self, value: Any, is_method: bool = False) -> Function:
        if not (function := self.of(value, is_method)):
            raise NotPlain(Obstacle(f"one of its handlers is a {type(value).__name__}"))
        return function

    def of(self, value: Any, is_method: bool = False) -> Function | None:
        """The function that its author wrote, beneath any decorators."""
        if id(value) in self._made or not (layers := _layers(value)):
            return self._made.get(id(value))
        made = self._made[id(value)] = self._as_written(layers[-1])
        made.is_async, made.is_method = any(map(_is_async, layers)), is_method
        if discovery.is_a_batch_wrapper(value) and discovery.holder_of(value):
            others = (each for each in layers[:-1] if not discovery.is_a_batch_wrapper(each))
            made.is_batched, made.wrappers = True, list(map(self._as_written, others))
        else:
            made.is_wrapped = value is not layers[-1]
        return made

    def _as_written(self, function: FunctionType) -> Function:
        find_node, look_up = partial(_node_of, function), partial(self._look_up, function)
        file = function.__code__.co_filename
        return Function(function.__name__, file, find_node, look_up, _is_async(function))

    def _look_up(self, within: FunctionType, names: Sequence[str]) -> Function | Imported | None:
        scopes = discovery.closure(within), within.__globals__, vars(builtins)
        first, *rest = names
        value: Any = next((scope[first] for scope in scopes if first in scope), None)
        while rest and type(value) is ModuleType and rest[0] in vars(value):
            value = vars(value)[rest.pop(0)]
        function = None if rest else self.of(value)
        if function and (function.is_batched or function.file == within.__code__.co_filename):
            return function
        if type(value) is ModuleType:
            return Imported.named(".".join((value.__name__, *rest)))
        if type(value) in (FunctionType, BuiltinFunctionType) or issubclass(type(value), type):
            return Imported.named(".".join((str(value.__module__), value.__name__, *rest)))
        return None


def _layers(value: Any) -> list[FunctionType]:
    """The plain functions in a stack of decorators, from the outermost to the one in the middle."""
    found: list[FunctionType] = []
    seen = set()
    while value is not None and id(value) not in seen:
        seen.add(id(value))
        if type(value) is FunctionType:
            found.append(value)
        inner = inspect.getattr_static(value, "__wrapped__", None)
        if inner is not None and type(value).__name__.endswith("FunctionWrapper"):
            inner = value.__wrapped__
        elif inner is None and type(value) is FunctionType:
            # A decorator that does not say what it wraps has it in its closure.
            held = (each for each in discovery.closure(value).values() if _is_async(each))
            inner = None if _is_async(value) or value.__name__ == "__init__" else next(held, None)
        value = inner
    return found


def _is_async(value: Any) -> bool:
    is_function = type(value) is FunctionType
    return is_function and (inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value))


def _node_of(function: FunctionType) -> FunctionNode | None:
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions(text).get((code.co_name, code.co_firstlineno))


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], FunctionNode]:
    """Each function of a file, by its name and the line of its first decorator."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    return {
        (node.name, min(each.lineno for each in (node, *node.decorator_list))): node
        for node in ast.walk(tree)
        if isinstance(node, FunctionNode)
    }
