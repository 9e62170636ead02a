"""A deployment's code as the reading sees it: functions, and what the names in them stand for."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from serve_ext._deploy.obstacle import Obstacle

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_LONGEST_QUOTE = 60


class NotPlain(Exception):
    """Ends the reading at the first thing that cannot be shown to be safe."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class OutOfSight(Exception):
    """The answer lies in a file that the checker has not read. A deploy would see it."""


class Imported(NamedTuple):
    """A module, class or function from elsewhere, by its top package and its own name."""

    package: str
    name: str
    # It is in another file of the project, and may be a batched function.
    is_out_of_sight: bool = False

    @classmethod
    def named(cls, dotted: str, is_out_of_sight: bool = False) -> "Imported":
        return cls(dotted.partition(".")[0], dotted.rpartition(".")[2], is_out_of_sight)


GATHERED = Imported("serve_ext", "gathered")


class Bound(NamedTuple):
    """A handle that was given to `bind`, or what `serve_ext.gathered` has made of one."""

    callee: str
    is_gathered: bool


@dataclass(eq=False)
class Function:
    """One function or method."""

    name: str
    file: str
    # Gives its definition, or None if it has no source.
    find_node: Callable[[], FunctionNode | None]
    # Gives the meaning of a name that is not local to it, with any attributes that follow.
    look_up: Callable[[Sequence[str]], "Function | Imported | None"]
    is_async: bool
    # Its first parameter is the deployment's instance or class.
    is_method: bool = False
    is_batched: bool = False
    # A decorator that we do not know has put something else in its place.
    is_wrapped: bool = False
    # For a batched function: those that other decorators have put around it.
    wrappers: Sequence["Function"] = ()

    @cached_property
    def node(self) -> FunctionNode:
        if not (node := self.find_node()):
            raise NotPlain(Obstacle(f"{self.name} has no source to read"))
        return node

    @cached_property
    def parameters(self) -> list[ast.arg]:
        given = self.node.args
        every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        return [each for each in every if each]

    @cached_property
    def receiver(self) -> str | None:
        """The name of its `self`."""
        return self.parameters[0].arg if self.is_method and self.parameters else None

    @cached_property
    def is_generator(self) -> bool:
        return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(self.node))

    @cached_property
    def local_names(self) -> set[str]:
        names, outer = {each.arg for each in self.parameters}, set()
        for node in own_nodes(self.node):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                names.add(node.id)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                outer.update(node.names)
            elif isinstance(node, FunctionNode | ast.ClassDef | ast.ExceptHandler | ast.MatchAs):
                names.add(node.name or "")
        return names - outer

    @cached_property
    def imports(self) -> dict[str, str]:
        """The full names of what it imports for itself."""
        found = {}
        for node in own_nodes(self.node):
            for each in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = each.asname or each.name.partition(".")[0]
                if isinstance(node, ast.ImportFrom):
                    found[name] = f"{node.module}.{each.name}"
                else:
                    found[name] = each.name if each.asname else name
        return found

    def refusal(self, node: ast.AST, what: str) -> NotPlain:
        """`what` completes a sentence that begins with the function's name."""
        return NotPlain(Obstacle(f"{self.name} {what}", self.file, getattr(node, "lineno", 0)))


@dataclass
class Code:
    """All of one deployment's code that a request can reach."""

    # The members of its class and of each base, in Python's order. One that is no function is None.
    classes: Sequence[Mapping[str, Function | None]] = ()
    # Its routes, or else the function that is the whole deployment.
    handlers: Sequence[Function] = ()
    # For each argument of `bind`, by place or by keyword: the deployment that it is, if any.
    callees: Mapping[int | str, str | None] = field(default_factory=dict)
    # A base class is in a file that the checker has not read.
    has_unseen_base: bool = False

    @property
    def has_callees(self) -> bool:
        return any(self.callees.values())

    def methods(self) -> dict[str, Function]:
        members = {name: each for base in reversed(self.classes) for name, each in base.items()}
        return {name: each for name, each in members.items() if each}

    def meaning(self, node: ast.AST, within: Function) -> Function | Imported | None:
        """What a name or attribute stands for, where that is certain before the code runs."""
        if isinstance(node, ast.Attribute) and is_call_of(node.value, "super"):
            owners = (at for at, base in enumerate(self.classes) if _defines(base, within))
            return self._member(node.attr, self.classes[next(owners, len(self.classes)) + 1 :])
        if not (names := dotted(node)):
            return None
        if names[0] == within.receiver:
            is_fixed = len(names) == 2 and names[1] not in self.assignments
            return self._member(names[1], self.classes) if is_fixed else None
        if names[0] in within.imports:
            return Imported.named(".".join((within.imports[names[0]], *names[1:])))
        return None if names[0] in within.local_names else within.look_up(names)

    @cached_property
    def assignments(self) -> dict[str, list[tuple[Function, ast.expr | None]]]:
        """For each attribute of `self`: where methods assign it, and what, if that is evident."""
        found: dict[str, list[tuple[Function, ast.expr | None]]] = {}
        for method in (each for base in self.classes for each in base.values()):
            if not (method and method.find_node()):
                continue
            values = dict(_assigned_values(method.node))
            for node in ast.walk(method.node):
                is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_stored and (names := dotted(node))[:-1] == [method.receiver]:
                    found.setdefault(names[-1], []).append((method, values.get(node)))
        return found

    @cached_property
    def handles(self) -> dict[str, Bound]:
        """The attributes that only `__init__` sets, to a handle that was bound."""
        if not ((constructor := self.methods().get("__init__")) and constructor.find_node()):
            return {}
        given = constructor.node.args
        positional = [each.arg for each in (*given.posonlyargs, *given.args)][1:]
        bound = {name: self.callees.get(place) for place, name in enumerate(positional)}
        bound |= {key: callee for key, callee in self.callees.items() if isinstance(key, str)}

        def behind(node: ast.AST | None, is_gathered: bool = False) -> Bound | None:
            """Follows `gathered(model.options(stream=False).embed)` back to `model`."""
            match node:
                case ast.Call(function, [inner]) if self.meaning(function, constructor) == GATHERED:
                    return behind(inner, is_gathered=True)
                case ast.Call(ast.Attribute(inner, "options")) | ast.Attribute(inner):
                    return behind(inner, is_gathered)
                case ast.Name(name) if callee := bound.get(name):
                    return Bound(callee, is_gathered)
            return None

        found = {}
        for attribute, places in self.assignments.items():
            handles = {behind(value) if method is constructor else None for method, value in places}
            if len(handles) == 1 and (handle := handles.pop()):
                found[attribute] = handle
        return found

    def _member(
        self, name: str, classes: Sequence[Mapping[str, Function | None]]
    ) -> Function | Imported | None:
        unseen = Imported("", name, is_out_of_sight=True) if self.has_unseen_base else None
        return next((base[name] for base in classes if name in base), unseen)


def dotted(node: ast.AST) -> list[str]:
    """The names in `a.b.c`. The list is empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return (outer := dotted(node.value)) and [*outer, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c`, or a name itself. It is empty for any other expression."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def is_call_of(node: ast.AST, *names: str) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) in names


def quoted(node: ast.AST) -> str:
    text = " ".join(ast.unparse(node).split())
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[:_LONGEST_QUOTE]}...`"


def own_nodes(outer: ast.AST) -> Iterator[ast.AST]:
    """The nodes within one, apart from the insides of functions that are only defined there."""
    pending = list(ast.iter_child_nodes(outer))
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, FunctionNode | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def _defines(base: Mapping[str, Function | None], function: Function) -> bool:
    # By its definition, as Ray gives each route a copy of its method.
    return bool((own := base.get(function.name)) and own.find_node() is function.node)


def _assigned_values(function: FunctionNode) -> Iterator[tuple[ast.AST, ast.expr]]:
    pending: list[tuple[ast.expr, ast.expr]] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pending += [(target, node.value) for target in targets]
    while pending:
        target, value = pending.pop()
        if not (isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)):
            yield target, value
        elif len(target.elts) == len(value.elts):
            pending += zip(target.elts, value.elts, strict=True)
