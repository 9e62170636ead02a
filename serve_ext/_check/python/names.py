"""What a module's names stand for, as far as that is certain without running it."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

# Stands for a value that only running the code would give.
UNKNOWN: Any = type("Unknown", (), {"__repr__": lambda _: "..."})()
_READ_ONLY_METHODS = {"copy", "get", "items", "keys", "values"}
Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
# By key: where it is written, and its value.
Entries = dict[Any, tuple[ast.expr | ast.keyword, ast.expr]]


class Names:
    """A name counts if the whole module binds it to one thing, in whatever scope.

    So does one that only the module's own statements bind, one after another, as is common with
    `app`. Where such a statement uses it, it means what was bound last before that.
    """

    def __init__(self, tree: ast.Module, package: str) -> None:
        self.nodes = list(ast.walk(tree))
        # The modules that it may import, and the names that it takes from them.
        self.imports: set[str] = set()
        self._package = package
        self._changed: set[str] = set()
        bindings: defaultdict[str, set[Any]] = defaultdict(set)
        by_statement: dict[ast.AST, dict[str, Any]] = {each: {} for each in tree.body}
        bound_within: set[str] = set()
        targets: set[ast.AST] = set()
        for node in self.nodes:
            for name, meaning in self._bindings(node, targets):
                bindings[name].add(meaning)
                if node in by_statement:
                    by_statement[node][name] = meaning
                else:
                    bound_within.add(name)
        self.bound = {name: next(iter(each)) for name, each in bindings.items() if len(each) == 1}
        # What a name means where it is used, and what each means once the module has run.
        self._used: dict[ast.Name, Any] = {}
        self.at_the_end = dict(self.bound)
        rebound = bindings.keys() - self.bound.keys() - bound_within
        for statement, made in by_statement.items() if rebound else ():
            for each in _run_at_once(statement):
                if isinstance(each, ast.Name) and each.id in rebound:
                    self._used[each] = self.at_the_end.get(each.id)
            self.at_the_end |= {name: made[name] for name in made.keys() & rebound}

    def exported(self, name: str) -> ast.Name:
        """A use of the name by whoever imports the module."""
        self._used[use := ast.Name(name)] = self.at_the_end[name]
        return use

    def _meaning(self, node: ast.Name) -> Any:
        return self._used.get(node) or self.bound.get(node.id)

    def dotted(self, node: ast.AST) -> str | None:
        """The full name of what was imported, such as `ray.serve.batch`."""
        node = self.follow(node)
        if isinstance(node, ast.Attribute):
            return (outer := self.dotted(node.value)) and f"{outer}.{node.attr}"
        meaning = self._meaning(node) if isinstance(node, ast.Name) else None
        return meaning if isinstance(meaning, str) else None

    def follow(self, node: ast.AST) -> ast.AST:
        """Through constants, to the expression or definition that gives the value."""
        seen = set()
        while isinstance(node, ast.Name) and node not in seen:
            seen.add(node)
            meaning = self._meaning(node)
            is_changed = node.id in self._changed and self._is_container(meaning)
            if is_changed or not isinstance(meaning, ast.AST):
                break
            node = meaning
        return node

    def with_its_bases(self, node: ast.AST) -> list[ast.ClassDef | None]:
        """A class and its bases, depth first. None stands for one that is defined elsewhere."""
        found: dict[ast.ClassDef | None, None] = {}
        pending = [node]
        while pending:
            base = self.follow(pending.pop())
            if not isinstance(base, ast.ClassDef):
                found[None] = None
            elif base not in found:
                found[base] = None
                pending += reversed(base.bases)
        return list(found)

    def entries(self, node: ast.AST) -> tuple[Entries, bool] | None:
        """Returns the entries of a dict or a call's keywords, and whether those are all."""
        node = self.follow(node)
        pairs: list[tuple[Any, Any, ast.expr]]
        if isinstance(node, ast.Dict):
            written = zip(node.keys, node.values, strict=True)
            pairs = [(key and self.value(key), key, value) for key, value in written]
        elif isinstance(node, ast.Call):
            pairs = [(each.arg, each.arg and each, each.value) for each in node.keywords]
        else:
            return None
        entries: Entries = {}
        is_whole = not (self.is_dict(node) and getattr(node, "args", None))
        for key, where, value in pairs:
            if where is None:
                more, is_all = (self.is_dict(value) and self.entries(value)) or ({}, False)
                if not is_all and isinstance(node, ast.Dict):
                    # An unknown mapping may replace the values before it, though not the keys.
                    entries = {name: (at, ast.Name("")) for name, (at, _) in entries.items()}
                entries, is_whole = {**entries, **more}, is_whole and is_all
            elif isinstance(key, str):
                entries[key] = where, value
            else:
                is_whole = False
        return entries, is_whole

    def is_dict(self, node: ast.AST) -> bool:
        node = self.follow(node)
        return isinstance(node, ast.Dict) or (
            isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict"
        )

    def value(self, node: ast.AST) -> Any:
        """A dict may have UNKNOWN as a value, and has it as a key if it may have more keys."""
        node = self.follow(node)
        if self.is_dict(node):
            return self.keywords(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mult):
            left, right = self.value(node.left), self.value(node.right)
            if all(type(each) in (int, float) and abs(each) < 2**63 for each in (left, right)):
                return left + right if isinstance(node.op, ast.Add) else left * right
        try:
            return ast.literal_eval(node) if isinstance(node, ast.expr) else UNKNOWN
        except (ValueError, TypeError):
            return UNKNOWN

    def keywords(self, node: ast.AST) -> dict[Any, Any]:
        entries, is_whole = self.entries(node) or ({}, False)
        values = {key: self.value(value) for key, (_, value) in entries.items()}
        return values if is_whole else {**values, UNKNOWN: UNKNOWN}

    def _is_container(self, node: Any) -> bool:
        is_dict_call = getattr(getattr(node, "func", None), "id", None) == "dict"
        return is_dict_call or isinstance(node, ast.Dict | ast.List | ast.Name)

    def _bindings(self, node: ast.AST, targets: set[ast.AST]) -> Iterator[tuple[str, Any]]:
        """Each name that the node binds, with a dotted name, a node, or a mark of the unknown."""
        if isinstance(node, ast.Import):
            for each in node.names:
                self.imports.add(each.name)
                top = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (top, top)
        elif isinstance(node, ast.ImportFrom):
            parents = self._package.split(".")
            base = parents[: len(parents) - node.level + 1] if node.level else []
            module = ".".join(filter(None, [*base, node.module]))
            for each in node.names:
                self.imports.add(dotted := f"{module}.{each.name}".lstrip("."))
                yield each.asname or each.name, dotted
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    targets.add(target)
                    yield target.id, node.value
        elif isinstance(node, Definition):
            yield node.name, node
        elif isinstance(node, ast.arg):
            yield node.arg, UNKNOWN
        elif isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load) and node not in targets:
                yield node.id, UNKNOWN
        elif isinstance(node, ast.Subscript | ast.Attribute):
            is_read = getattr(node, "attr", "get") in _READ_ONLY_METHODS
            if not (is_read and isinstance(node.ctx, ast.Load)):
                while isinstance(node, ast.Subscript | ast.Attribute):
                    node = node.value
                self._changed.add(getattr(node, "id", ""))


def _run_at_once(statement: ast.AST) -> Iterator[ast.AST]:
    """A statement's nodes, without the bodies of its functions."""
    pending = [statement]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += node.decorator_list
        elif not isinstance(node, ast.Lambda):
            pending += ast.iter_child_nodes(node)
