"""A deployment's batched functions, with the sizes that they will have once setters have run."""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from serve_ext._check.python.keys import known_as, schema_with
from serve_ext._check.python.model import Batches, Shapes, Spot
from serve_ext._check.python.names import UNKNOWN, Definition, Names
from serve_ext._deploy.limits import BatchShape

_BATCH_SETTINGS = (
    "max_batch_size",
    "batch_wait_timeout_s",
    "max_concurrent_batches",
    "batch_size_fn",
)
_SETTERS = {"set_max_batch_size": "size", "set_max_concurrent_batches": "concurrent"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Comprehension = ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp


class BatchFinder:
    """Reads one module. It `stands_alone` if it imports no other file of its project."""

    def __init__(self, names: Names, spot: Callable[[ast.AST], Spot], stands_alone: bool) -> None:
        self._names, self._spot, self._stands_alone = names, spot, stands_alone
        self._has_setters = any(getattr(node, "attr", None) in _SETTERS for node in names.nodes)
        # What the module itself defines, apart from deployments.
        self._helpers = {
            each
            for each in ast.iter_child_nodes(names.nodes[0])
            if isinstance(each, Definition)
            and "serve.deployment"
            not in (known_as(names, getattr(d, "func", d)) for d in each.decorator_list)
        }

    def of(self, definition: ast.AST) -> Batches:
        if not isinstance(definition, Definition):
            return Batches()
        members = [
            each for owner in self._with_what_it_uses(definition) for each in self._members(owner)
        ]
        found = (
            self._shape(member.name, self._names.follow(decorator))
            for member in dict.fromkeys(members)
            if isinstance(member, Definition)
            for decorator in member.decorator_list
        )
        written = tuple(filter(None, found))
        shapes = self._after_setters(written, set())
        reconfigured = self._after_setters(written, {"reconfigure"})
        is_whole = self._stands_alone and not getattr(definition, "bases", None)
        decorated = (n for n in self._names.nodes if isinstance(n, _Function) and n.decorator_list)
        return Batches(
            shapes,
            reconfigured,
            is_resized=reconfigured != written,
            maps_lists=self._maps_lists(definition, {shape.name for shape, _ in written}),
            names=frozenset(each.name for each in decorated) if is_whole else None,
        )

    def _members(self, definition: Definition) -> Iterable[ast.AST]:
        if not isinstance(definition, ast.ClassDef):
            return [definition]
        bases = filter(None, reversed(self._names.with_its_bases(definition)))
        return {getattr(each, "name", ""): each for base in bases for each in base.body}.values()

    def _with_what_it_uses(self, definition: Definition) -> list[Definition]:
        """With the file's functions and classes that its code names, such as a member object's."""
        found, pending = {definition: None}, [definition]
        while pending:
            functions = (
                each for each in self._members(pending.pop()) if isinstance(each, _Function)
            )
            code = (node for each in functions for line in each.body for node in ast.walk(line))
            for name in (node for node in code if isinstance(node, ast.Name)):
                # A global may be an object of such a class.
                meant = self._names.follow(name)
                meant = self._names.follow(meant.func) if isinstance(meant, ast.Call) else meant
                if isinstance(meant, Definition) and meant in self._helpers and meant not in found:
                    found[meant] = None
                    pending.append(meant)
        return list(found)

    def _maps_lists(self, definition: ast.AST, batched: set[str]) -> bool:
        return any(
            known_as(self._names, node) == "serve_ext.map"
            or (
                isinstance(node, _Comprehension)
                and any(_name_of(each) in {*batched, "remote"} for each in ast.walk(node))
            )
            for node in ast.walk(definition)
        )

    def _after_setters(self, written: Shapes, called: set[str]) -> Shapes:
        """A function is left out if one of its sizes is known only when the code runs."""
        if not self._has_setters:
            return written
        at_start = self._running({"__init__", *called}, with_callers=False)
        ever = self._running({"__init__", "__call__", "check_health", *called}, with_callers=True)
        own_names, shapes = {shape.name for shape, _ in written}, []
        arguments = {n.func: n.args for n in ever if isinstance(n, ast.Call) and len(n.args) == 1}
        for shape, spot in written:
            sizes: dict[str, Any] = {}
            for setter, field in _SETTERS.items():
                uses = [
                    node
                    for node in ever
                    if isinstance(node, ast.Attribute)
                    and node.attr == setter
                    and _name_of(node.value) not in own_names - {shape.name}
                ]
                values = [
                    self._names.value(arguments[use][0])
                    if use in arguments and _name_of(use.value) == shape.name
                    else UNKNOWN
                    for use in uses
                ]
                values += [] if at_start.intersection(uses) else [getattr(shape, field)]
                sizes[field] = max(values) if {*map(type, values)} == {int} else UNKNOWN
            if UNKNOWN not in sizes.values():
                shapes.append((replace(shape, **sizes), spot))
        return tuple(shapes)

    def _running(self, entries: set[str], with_callers: bool) -> set[ast.AST]:
        """The module's own code, the functions of these names, and all that those mention."""
        functions = [node for node in self._names.nodes if isinstance(node, _Function)]
        pending = [module := self._names.nodes[0]]
        pending += [
            f for f in functions if f.name in entries or (with_callers and f.decorator_list)
        ]
        running, mentioned = set[ast.AST](), set(entries)
        while pending:
            running |= (nodes := set(_own_nodes(outer := pending.pop())))
            if outer is module and not with_callers:
                # It reaches a method only through a handle, once the replica has started.
                nodes = {node for node in nodes if isinstance(node, ast.Name)}
            new = {*map(_name_of, nodes)} - mentioned
            mentioned |= new
            pending += [each for each in functions if each.name in new]
        return running

    def _shape(self, function: str, decorator: ast.AST) -> tuple[BatchShape, Spot] | None:
        call = decorator if isinstance(decorator, ast.Call) else None
        name = known_as(self._names, call.func if call else decorator)
        if name not in ("serve.batch", "serve_ext.batch"):
            return None
        values = dict(schema_with(name).sections["batch"].defaults)
        values |= self._names.keywords(call) if call else {}
        size, _, concurrent, size_fn = map(values.get, _BATCH_SETTINGS)
        if (sizes := values.get("sizes")) is not None:
            is_known = isinstance(sizes, list | tuple) and {*map(type, sizes)} == {int}
            size = max(sizes) if is_known else UNKNOWN
        elif size is None:
            size = schema_with("serve.batch").sections["batch"].defaults["max_batch_size"]
        if UNKNOWN in values or (call and call.args) or not type(size) is type(concurrent) is int:
            return None
        where = (
            next((k for k in call.keywords if k.arg in ("sizes", "max_batch_size")), call)
            if call
            else decorator
        )
        return BatchShape(function, size, concurrent, size_fn is None), self._spot(where)


def _name_of(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _own_nodes(outer: ast.AST) -> Iterator[ast.AST]:
    """Yields a function's nodes, without those of the functions that it only defines."""
    pending = list(ast.iter_child_nodes(outer))
    while pending:
        if not isinstance(node := pending.pop(), _Function):
            yield node
            pending += ast.iter_child_nodes(node)
