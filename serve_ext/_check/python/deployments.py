"""A module's deployments and apps, as its decorators, `.options` and `.bind` make them."""

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from serve_ext._check.python.batches import BatchFinder
from serve_ext._check.python.keys import Keys, known_as, offset_of, section_of
from serve_ext._check.python.model import App, Deployment, Made, Module, Spot
from serve_ext._check.python.names import UNKNOWN, Definition, Names
from serve_ext._check.python.reading import FileReader
from serve_ext._check.source import Source
from serve_ext._core.settings import KEY


def understand(
    source: Source,
    names: Names,
    imported: Callable[[str], Made],
    is_own: Callable[[str], bool],
    module: Module,
) -> None:
    """Fill in what the module makes, and what is wrong with each of its calls by itself.

    `is_own` says whether a dotted name leads into a file of the project.
    """
    maker, keys = Maker(source, names, imported, is_own, not module.imports), Keys(source, names)
    outermost: dict[Spot, Deployment] = {}
    varied = set()
    for node in names.nodes:
        if isinstance(node, ast.Call):
            found = keys.of_call(node, maker.sets_a_deployment(node))
            module.findings += filter(None, map(source.located, found))
        elif isinstance(node, ast.FunctionDef):
            module.findings += filter(None, map(source.located, keys.of_a_plain_def(node)))
        made = maker.made_by(node) if isinstance(node, ast.Call | Definition) else None
        if isinstance(made, App) and isinstance(node, ast.Call):
            module.apps.append(made)
        elif isinstance(made, Deployment):
            is_variant = outermost.setdefault(made.origin, made) is not made
            method = getattr(getattr(node, "func", None), "attr", "")
            # With `.options`, it is not known which variant will be bound.
            if is_variant and (isinstance(node, Definition) or method == "options"):
                varied.add(made.origin)
    module.deployments = [each for origin, each in outermost.items() if origin not in varied]
    exported = ((name, maker.made_by(names.exported(name))) for name in names.at_the_end)
    module.made = {name: made for name, made in exported if made}


class Maker:
    """Works out what the expressions of one module make."""

    def __init__(
        self,
        source: Source,
        names: Names,
        imported: Callable[[str], Made],
        is_own: Callable[[str], bool],
        stands_alone: bool,
    ) -> None:
        self._source = source
        self._names = names
        self._imported, self._is_own = imported, is_own
        self._made: dict[ast.AST, Made] = {}
        self._batches = BatchFinder(names, self._spot, stands_alone)
        self._assigns_reconfigure = any(
            isinstance(node, ast.Attribute)
            and node.attr == "reconfigure"
            and isinstance(node.ctx, ast.Store)
            for node in names.nodes
        )

    def made_by(self, node: ast.AST) -> Made:
        node = self._names.follow(node)
        if node not in self._made:
            self._made[node] = None  # For a definition that refers to itself.
            self._made[node] = self._make(node)
        return self._made[node]

    def sets_a_deployment(self, call: ast.Call) -> bool:
        function = call.func
        if isinstance(function, ast.Attribute) and function.attr == "options":
            return isinstance(self.made_by(function.value), Deployment)
        return known_as(self._names, function) == "serve.deployment"

    def _make(self, node: ast.AST) -> Made:
        if isinstance(node, Definition):
            return self._defined(node)
        if dotted := self._names.dotted(node):
            return self._imported(dotted)
        if not isinstance(node, ast.Call):
            return None
        function = node.func
        if isinstance(function, ast.Attribute) and function.attr in ("options", "bind"):
            owner = self.made_by(function.value)
            if isinstance(owner, Deployment):
                return (
                    self._bound(owner, node) if function.attr == "bind" else self._set(owner, node)
                )
        if len(node.args) == 1:
            is_direct = known_as(self._names, function) == "serve.deployment"
            inner = self._names.follow(node.args[0])
            return self._decorated(inner, self.made_by(inner), node if is_direct else function)
        return None

    def _defined(self, definition: Definition) -> Made:
        made: Made = None
        for decorator in reversed(definition.decorator_list):
            made = self._decorated(definition, made, decorator)
        if made or definition.decorator_list or isinstance(definition, ast.ClassDef):
            return made
        # An app's builder.
        returns = [each for each in ast.walk(definition) if isinstance(each, ast.Return)]
        built = self.made_by(returns[0].value) if len(returns) == 1 and returns[0].value else None
        return built if isinstance(built, App) else None

    def _decorated(self, inner: ast.AST, made: Made, decorator: ast.AST) -> Made:
        decorator = self._names.follow(decorator)
        call = decorator if isinstance(decorator, ast.Call) else None
        name = known_as(self._names, call.func if call else decorator)
        if name == "serve.deployment":
            own_name = inner.name if isinstance(inner, Definition) else UNKNOWN
            read = partial(FileReader(self._names, self._source.name, self._is_own).read, inner)
            batches = self._batches.of(inner)
            plain = Deployment(self._spot(inner), {"name": own_name}, {}, batches, read)
            plain = replace(plain, lacks_reconfigure=self._lacks_reconfigure(inner))
            return self._set(plain, call) if call else plain
        if name == "serve_ext.options" and call and isinstance(made, Deployment):
            ours, given = made.our_options(), self._names.keywords(call)
            if isinstance(ours, dict) and all(
                isinstance(each, dict) for each in (*ours.values(), *given.values())
            ):
                ours = ours | {key: ours.get(key, {}) | values for key, values in given.items()}
            else:
                ours = UNKNOWN
            return made.with_settings({KEY: ours}, {KEY: self._spot(call)})
        return None

    def _lacks_reconfigure(self, definition: ast.AST) -> bool:
        """False also where a base, a decorator or an assignment may bring that method."""
        if not isinstance(definition, Definition):
            return False
        is_class = isinstance(definition, ast.ClassDef)
        for each in self._names.with_its_bases(definition) if is_class else [definition]:
            if each is None or getattr(each, "keywords", None):
                return False
            decorators = (
                getattr(d, "func", d) for d in map(self._names.follow, each.decorator_list)
            )
            if not all(known_as(self._names, decorator) for decorator in decorators):
                return False
            members = (getattr(n, "name", None) or getattr(n, "id", None) for n in ast.walk(each))
            if is_class and {"reconfigure", "__getattr__", "__new__", "setattr"} & {*members}:
                return False
        return not self._assigns_reconfigure

    def _set(self, deployment: Deployment, call: ast.Call) -> Deployment:
        names, settings = self._names, self._names.keywords(call)
        spots = {}
        for key, (where, value) in (names.entries(call) or ({}, False))[0].items():
            spots[key] = self._spot(where)
            if section_of(names, value):
                settings[key] = names.keywords(value)
        return deployment.with_settings(settings, spots)

    def _bound(self, deployment: Deployment, call: ast.Call) -> App:
        callees, is_whole = [], True
        pending: list[Any] = [*call.args, *(each.value for each in call.keywords)]
        seen = set()
        while pending:
            if (node := self._names.follow(pending.pop())) in seen:
                continue
            seen.add(node)
            if isinstance(made := self.made_by(node), App) and not isinstance(node, Definition):
                callees.append(made)
            elif isinstance(node, ast.List | ast.Tuple | ast.Dict):
                pending += node.values if isinstance(node, ast.Dict) else node.elts
            elif not isinstance(node, ast.JoinedStr) and self._names.value(node) is UNKNOWN:
                is_whole = False
            else:
                is_whole &= not self._names.is_dict(node)
        given: dict[Any, ast.expr] = dict(enumerate(call.args))
        given |= {each.arg: each.value for each in call.keywords}
        made_by = {key: self.made_by(value) for key, value in given.items()}
        arguments = {key: made for key, made in made_by.items() if isinstance(made, App)}
        return App(deployment, tuple(callees), is_whole, arguments if is_whole or callees else None)

    def _spot(self, node: ast.AST) -> Spot:
        return Spot(self._source, offset_of(self._source, node))
