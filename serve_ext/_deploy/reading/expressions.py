"""Evaluates a handler's expressions in Python's order, to see what they wait for and hold."""

import ast
from collections.abc import Callable, Iterable, Sequence

from serve_ext._deploy.reading import allowed, helpers
from serve_ext._deploy.reading.batched import returns_exceptions
from serve_ext._deploy.reading.code import (
    GATHERED,
    Function,
    Imported,
    OutOfSight,
    dotted,
    last_name,
    quoted,
)
from serve_ext._deploy.reading.state import Kind, Value, either, merged
from serve_ext._deploy.reading.walk import BATCH, BODY, CALL, YIELD, Walk

# Walks through a function with these arguments, by place and by keyword, and gives its result.
Enter = Callable[[Function, ast.AST, Sequence[Value], dict[str | None, Value]], Value]
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_HANDLES = Kind.HANDLE, Kind.GATHERED
IN_A_LOOP = "waits for {} in a loop"


class Expressions:
    """Whatever is not recognised here is taken to make something that is held."""

    def __init__(self, walk: Walk, enter: Enter) -> None:
        self._walk, self._code, self._enter = walk, walk.code, enter

    def value(self, node: ast.AST) -> Value:
        walk = self._walk
        match node:
            case ast.Constant(constant):
                return Value(Kind.NUMBER if isinstance(constant, int | float) else Kind.DATA)
            case ast.Name() | ast.Attribute():
                return self._named(node)
            case ast.Subscript(whole, index):
                return self.part_of(self.operands([whole, index])[0], node)
            case ast.Starred(inner) | ast.keyword(_, inner):
                return self.value(inner)
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict():
                return self._container(node)
            case ast.BinOp(left, operator, right):
                return self.arithmetic(node, operator, self.operands([left, right]))
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                self.operands(_children(node))
                return Value(Kind.NUMBER)
            case ast.UnaryOp(_, operand):
                return self.arithmetic(node, ast.Mult(), [self.value(operand)])
            case ast.IfExp(test, chosen, otherwise):
                self.value(test)
                return self._one_of([chosen], [otherwise])
            case ast.BoolOp(_, [first, *rest]):
                return either([self.value(first), self._one_of([], rest)])
            case ast.NamedExpr(target, inner):
                self.bind(target, found := self.value(inner), node)
                return found
            case ast.Call():
                return self._call(node)
            case ast.Await(inner):
                return self._awaited(inner)
            case ast.Yield(inner):
                # A chunk leaves at once, and is then Serve's.
                self.operands([inner] if inner else [])
                walk.wait(YIELD)
                return Value()
        if isinstance(node, _Comprehension):
            return self._comprehension(node)
        self.operands(_children(node))
        return walk.made_by(node)

    def operands(self, nodes: Iterable[ast.AST]) -> list[Value]:
        """Each is held while the later ones are evaluated."""
        for node in (nodes := list(nodes)):
            found = self.value(node)
            self._walk.state.values[node] = found
        return [self._walk.state.values.pop(node) for node in nodes]

    def part_of(self, whole: Value, node: ast.AST) -> Value:
        if whole.holds:
            return self._walk.made_by(
                node, frozenset().union(*(h.whole or {h} for h in whole.holds))
            )
        if whole.kind in (Kind.DATA, Kind.LIST) and last_name(node) not in allowed.SHARED_PARTS:
            return Value()
        return whole if whole.kind is Kind.HANDLE else Value(Kind.SHARED)

    def arithmetic(self, node: ast.AST, operator: ast.operator, sides: list[Value]) -> Value:
        """A number times a list is no number, and may be of any size."""
        kinds = {each.kind for each in sides}
        may_mix = isinstance(operator, ast.Add | ast.Sub) and not any(s.holds for s in sides)
        if kinds == {Kind.NUMBER} or (may_mix and Kind.NUMBER in kinds):
            return Value(Kind.NUMBER)
        return self._walk.made_by(node)

    def bind(self, target: ast.AST, value: Value, source: ast.AST) -> None:
        walk = self._walk
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self.bind(each, self.part_of(value, each), source)
        elif isinstance(target, ast.Starred):
            self.bind(target.value, value, source)
        elif isinstance(target, ast.Name) and (key := walk.key_of(target.id)):
            is_of_a_member = value.kind is Kind.SHARED and not self._is_constant(source)
            walk.state.values[key] = walk.made_by(source) if is_of_a_member else value
        else:
            self.operands(_children(target))
            self.keep_in(target, value)

    def keep_in(self, container: ast.AST, value: Value) -> None:
        """The value is put into a local's object, or into a member."""
        walk = self._walk
        if member := helpers.member_of(container, walk.function):
            walk.change({member}, container)
            walk.use({member})
        root = container
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        # An attribute of `self` has one value at a time, however many requests there are.
        if isinstance(container, ast.Subscript) or not member:
            key = walk.key_of(last_name(root)) or (walk.frames[0], member or "a value")
            before = walk.state.values.get(key, Value())
            walk.state.values[key] = before._replace(holds=before.holds | value.holds)

    def stream(self, node: ast.AST) -> None:
        """It is read with `async for`, here or by a streaming response."""
        if self.value(node).kind not in (Kind.STREAM, Kind.RESPONSE):
            raise self._unknown_wait(node)
        self._walk.state.unawaited = None

    # Names.

    def _named(self, node: ast.Name | ast.Attribute) -> Value:
        walk, names = self._walk, dotted(node)
        if isinstance(node, ast.Name) and (key := walk.key_of(node.id)):
            return walk.state.values.get(key, Value())
        if isinstance(node, ast.Attribute) and not (names and not walk.key_of(names[0])):
            return self.part_of(self.value(node.value), node)
        if member := helpers.member_of(node, walk.function):
            walk.use({member})
        if isinstance(function := self._code.meaning(node, walk.function), Function):
            self._mention(function, node)
        is_own = len(names) > 1 and names[0] == walk.function.receiver
        if is_own and (bound := self._code.handles.get(names[1])):
            return Value(Kind.GATHERED if bound.is_gathered else Kind.HANDLE, target=bound.callee)
        return Value(Kind.SHARED)

    def _mention(self, function: Function, node: ast.AST) -> None:
        walk = self._walk
        if function.is_async or function.is_batched:
            raise walk.function.refusal(node, f"uses {quoted(node)} without waiting for it there")
        helpers.require_no_start_by(function, self._code)
        walk.change(helpers.members_changed(function, self._code), node)
        walk.use(helpers.members_used(function, self._code))

    def _is_constant(self, node: ast.AST) -> bool:
        """Whether it is a global by itself, or something that was imported."""
        node = getattr(node, "value", node) if not isinstance(node, ast.expr) else node
        meaning = self._code.meaning(node, self._walk.function)
        return isinstance(node, ast.Name) or isinstance(meaning, Imported)

    def _function(self, node: ast.AST) -> Function | None:
        walk = self._walk
        if isinstance(node, ast.Name) and (key := walk.key_of(node.id)):
            found: object = walk.state.values.get(key, Value()).target
        else:
            found = self._code.meaning(node, walk.function)
        return found if isinstance(found, Function) else None

    # Compound expressions.

    def _container(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            members = self.operands(each for pair in pairs for each in pair if each)
        else:
            members = self.operands(_children(node))
        whole = either([Value(), *members])
        is_new_list = isinstance(node, ast.List) and whole.kind is Kind.DATA
        return whole._replace(kind=Kind.LIST) if is_new_list else whole

    def _one_of(self, *branches: Sequence[ast.AST]) -> Value:
        walk, before, values, ends = self._walk, self._walk.state, [], []
        for branch in branches:
            walk.state = before.copy()
            values += [self.value(each) for each in branch]
            ends.append(walk.state)
        walk.state = merged(ends) or before
        return either(values)

    def _comprehension(self, node: _Comprehension) -> Value:
        walk, (first, *others) = self._walk, node.generators
        if first.is_async:
            self.stream(first.iter)
        else:
            self.value(first.iter)
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        with walk.forbidding(node, IN_A_LOOP):
            for each in others:
                if each.is_async:
                    walk.wait(BATCH)
                self.operands([each.iter, *each.ifs])
            self.operands([*first.ifs, *results])
        if not first.is_async:
            return walk.made_by(node)
        # The list grows while the request waits for each chunk.
        is_the_chunks = not others and [*map(ast.unparse, results)] == [ast.unparse(first.target)]
        walk.state.values[node] = Value() if is_the_chunks else walk.made_by(node)
        walk.wait(BATCH)
        return walk.state.values.pop(node)

    # Calls and waits.

    def _call(self, call: ast.Call) -> Value:
        """A call that is not awaited."""
        walk, method = self._walk, last_name(call.func)
        if (function := self._function(call.func)) and self._streams(function):
            self._wait_for(function, call)
            return Value(Kind.STREAM)
        if method in allowed.STREAMING_RESPONSES:
            helpers.require_no_start(call, walk.function)
            content, *rest = [*call.args, *(each.value for each in call.keywords)] or [call.func]
            self.stream(content)
            self.operands(rest)
            return Value()
        if function and function.is_async:
            self._mention(function, call.func)
        is_gathered = self._is_gathered(call.func)
        is_method = isinstance(call.func, ast.Attribute) and not (function or is_gathered)
        owner, *arguments = self.operands(
            [vars(call.func)["value"] if is_method else call.func, *call.args, *call.keywords]
        )
        if is_method and (member := helpers.member_of(call.func, walk.function)):
            walk.use({member})
        if self._code.meaning(call.func, walk.function) == GATHERED and arguments:
            is_a_handle = arguments[0].kind is Kind.HANDLE
            return arguments[0]._replace(kind=Kind.GATHERED) if is_a_handle else walk.made_by(call)
        if (owner.kind is Kind.HANDLE and method == "remote") or (
            owner.kind is Kind.GATHERED and not is_method
        ):
            walk.call_downstream(call, str(owner.target), either(arguments).holds)
            walk.state.unawaited = walk.function.refusal(call, "may not wait for its call")
            return Value(Kind.RESPONSE)
        helpers.require_no_start(call, walk.function)
        if owner.kind in _HANDLES and method == "options":
            return owner
        if allowed.gives_a_number(call, self._code, walk.function):
            return Value(Kind.NUMBER)
        if is_method and method == "get" and call.args and owner.kind is Kind.DATA:
            return either([self.part_of(owner, call), Value(holds=either(arguments).holds)])
        return walk.made_by(call)

    def _streams(self, function: Function) -> bool:
        return (function.is_async or function.is_batched) and function.is_generator

    def _awaited(self, node: ast.AST) -> Value:
        walk = self._walk
        if isinstance(node, ast.Call):
            function = self._function(node.func)
            if function and (function.is_async or function.is_batched):
                return self._wait_for(function, node)
            if self._code.meaning(node.func, walk.function) == Imported("serve_ext", "map"):
                return self._map(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr in allowed.BODY_READERS:
                if self.operands([node.func.value, *node.args, *node.keywords])[0] == Value():
                    walk.wait(BODY)
                    return Value()
                raise self._unknown_wait(node)
            is_remote = last_name(node.func) == "remote" and self._is_of_a_handle(node.func)
            if not (is_remote or self._is_gathered(node.func)):
                raise self._unknown_wait(node)
        if self.value(node).kind is not Kind.RESPONSE:
            raise self._unknown_wait(node)
        walk.state.unawaited = None
        walk.wait(CALL)
        return Value()

    def _is_of_a_handle(self, node: ast.AST) -> bool:
        member = helpers.member_of(node, self._walk.function)
        return not member or member.removeprefix("self.") in self._code.handles

    def _is_gathered(self, node: ast.AST) -> bool:
        """Whether it is what `serve_ext.gathered` has made, perhaps with other options."""
        walk = self._walk
        match node:
            case ast.Call(ast.Attribute(inner, "options")):
                return self._is_gathered(inner)
            case ast.Call(function):
                return self._code.meaning(function, walk.function) == GATHERED
            case ast.Name(name) if key := walk.key_of(name):
                return walk.state.values.get(key, Value()).kind is Kind.GATHERED
            case ast.Attribute(ast.Name(walk.function.receiver), name):
                return name in self._code.handles and self._code.handles[name].is_gathered
        return False

    def _wait_for(self, function: Function, call: ast.Call) -> Value:
        arguments = self.operands([*call.args, *call.keywords])
        if function.is_batched:
            self._walk.wait(BATCH, either(arguments).holds)
            return Value()
        by_place, by_name = arguments[: len(call.args)], arguments[len(call.args) :]
        if any(isinstance(each, ast.Starred) for each in call.args):
            return self._enter(function, call, [], {None: either(arguments)})
        names = (each.arg for each in call.keywords)
        return self._enter(function, call, by_place, dict(zip(names, by_name, strict=True)))

    def _map(self, call: ast.Call) -> Value:
        walk = self._walk
        if any(map(returns_exceptions, call.keywords)):
            raise walk.function.refusal(call, "may turn the error of a batch into results")
        if not call.args:
            raise self._unknown_wait(call)
        function = self._function(call.args[0])
        callee = None if function else self.value(call.args[0])
        items = either(self.operands([*call.args[1:], *call.keywords])).holds
        if function and function.is_batched:
            walk.wait(BATCH, items)
        elif callee and callee.kind in _HANDLES:
            walk.call_downstream(call, str(callee.target), items)
        else:
            raise self._unknown_wait(call.args[0])
        return Value()

    def _unknown_wait(self, node: ast.AST) -> Exception:
        within = self._walk.function
        meaning = self._code.meaning(node.func if isinstance(node, ast.Call) else node, within)
        if isinstance(meaning, Imported) and meaning.is_out_of_sight:
            return OutOfSight()
        return within.refusal(node, f"waits for {quoted(node)}")


def _children(node: ast.AST) -> list[ast.AST]:
    return [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
