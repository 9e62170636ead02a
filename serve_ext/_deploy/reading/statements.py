"""Follows every path through an `async def` entry point, and into the coroutines that it awaits.

The method is abstract interpretation: a value stands for all that it might be, and the states of
two paths are merged where they meet.
"""

import ast
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading import allowed, helpers
from serve_ext._deploy.reading.code import Code, Function, FunctionNode, last_name, quoted
from serve_ext._deploy.reading.expressions import IN_A_LOOP, Expressions
from serve_ext._deploy.reading.state import Kind, State, Value, either, merged
from serve_ext._deploy.reading.walk import BATCH, Frame, Walk

# Loops are read twice and coroutines once for each call, so the work could grow exponentially.
_MOST_STATEMENTS = 5000


def require_plain(entry_point: Function, code: Code) -> dict[str, Obstacle]:
    """Returns the deployments that it waits for, which must batch."""
    walk = Walk(code)
    _Statements(walk).enter(entry_point, entry_point.node, (), {})
    walk.end()
    return walk.callees


def require_known_decorators(function: Function) -> None:
    for decorator in function.node.decorator_list:
        is_call = isinstance(decorator, ast.Call)
        named = decorator.func if isinstance(decorator, ast.Call) else decorator
        is_a_route = is_call and isinstance(named, ast.Attribute)
        known = allowed.ROUTE_DECORATORS if is_a_route else allowed.MARKING_DECORATORS
        if last_name(named) not in known:
            raise function.refusal(decorator, f"has the decorator {quoted(named)}")
    if function.is_wrapped:
        raise function.refusal(function.node, "has been wrapped by other code")


class _Statements:
    """Each method that reads a block says whether any path comes out at its end."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._expressions = walk, Expressions(walk, self.enter)
        self._left = _MOST_STATEMENTS
        self._definers: dict[Function, Frame] = {}

    def enter(
        self,
        function: Function,
        call: ast.AST,
        by_place: Sequence[Value],
        by_name: dict[str | None, Value],
    ) -> Value:
        """Under the name None is whatever was passed with `*` or `**`."""
        walk, frame = self._walk, Frame(function, self._definers.get(function))
        if any(each.function.node is function.node for each in walk.frames):
            raise walk.function.refusal(call, "calls itself")
        require_known_decorators(function)
        # Any parameter may have got what no other has taken.
        given, rest = function.node.args, dict(by_name)
        names = [each.arg for each in (*given.posonlyargs, *given.args)]
        names = [name for name in names if name != function.receiver or frame.outer]
        passed = dict(zip(names, by_place, strict=False))
        passed |= {p.arg: rest.pop(p.arg) for p in function.parameters if p.arg in rest}
        others = either([Value(), *by_place[len(names) :], *rest.values()])
        for parameter in function.parameters:
            walk.state.values[frame, parameter.arg] = passed.get(parameter.arg, others)
        walk.frames.append(frame)
        if self._block(function.node.body):
            frame.returns.append((walk.state, Value()))
        walk.frames.pop()
        walk.state = merged(state for state, _ in frame.returns) or walk.state
        for name in function.local_names:
            walk.state.values.pop((frame, name), None)
        return either(value for _, value in frame.returns)

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        for statement in statements:
            if (left := self._left - 1) < 0:
                raise self._walk.function.refusal(statement, "has too many paths to follow")
            self._left, goes_on = left, self._statement(statement)
            self._walk.mark()
            if not goes_on:
                return False
        return True

    def _statement(self, node: ast.stmt) -> bool:
        walk, expressions = self._walk, self._expressions
        match node:
            case ast.Expr(ast.Call() as call):
                self._call(call)
            case ast.Expr(inner):
                expressions.value(inner)
            case ast.Assign(targets, inner):
                self._assign(targets, inner)
            case ast.AnnAssign(target, _, inner):
                if inner:
                    self._assign([target], inner)
            case ast.AugAssign(target, operator, inner):
                sides = expressions.operands([target, inner])
                expressions.bind(target, expressions.arithmetic(node, operator, sides), node)
            case ast.Delete(targets):
                for each in targets:
                    expressions.bind(each, Value(), node)
            case ast.Assert(test):
                expressions.value(test)
            case ast.Return(inner):
                result = expressions.value(inner) if inner else Value()
                walk.frames[-1].returns.append((walk.state.copy(), result))
                return False
            case ast.Raise(error):
                expressions.operands([error] if error else [])
                return False
            case ast.Break() | ast.Continue():
                return False
            case ast.If(test, body, otherwise):
                expressions.value(test)
                return self._one_of([body, otherwise], walk.state)
            case ast.Match(subject, cases):
                return self._match(subject, cases)
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._loop(node)
            case ast.With():
                return self._with(node)
            case ast.AsyncWith([first, *_]):
                raise walk.function.refusal(node, f"holds {quoted(first.context_expr)} open")
            case ast.Try():
                return self._try(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._define(node)
            case ast.Pass() | ast.Import() | ast.ImportFrom() | ast.Global() | ast.Nonlocal():
                pass
            case _:
                raise walk.function.refusal(node, "has a statement that cannot be judged")
        return True

    def _assign(self, targets: Sequence[ast.expr], source: ast.expr) -> None:
        expressions = self._expressions
        match targets, source:
            case [ast.Tuple(names)], ast.Tuple(sources) if len(names) == len(sources):
                for each in zip(names, expressions.operands(sources), sources, strict=True):
                    expressions.bind(*each)
            case _:
                value = expressions.value(source)
                for target in targets:
                    expressions.bind(target, value, source)

    def _call(self, call: ast.Call) -> None:
        """A call whose result is dropped is made for its effect, which may be to take something."""
        walk, expressions = self._walk, self._expressions
        match call.func:
            case ast.Attribute(ast.Name() as owner, "append" | "extend"):
                if expressions.value(owner).kind is Kind.LIST:
                    expressions.keep_in(owner, either(expressions.operands(call.args)))
                    return
        used = walk.state.used
        if last_name(call.func) == "set" and len(call.args) == 1:
            # It may be no gauge but a context variable, which keeps the value for the request.
            walk.state.values[call] = Value(holds=expressions.value(call.args[0]).holds)
        expressions.value(call)
        if not allowed.is_logging(call) and (member := helpers.member_of(call, walk.function)):
            walk.change({member}, call)
        helper = walk.code.meaning(call.func, walk.function)
        if allowed.is_reporting(call) and not isinstance(helper, Function):
            # Nothing that it has read can come back to the request.
            walk.state.used = used | walk.state.used_before_a_wait
        elif not (isinstance(helper, Function) and helpers.only_checks(helper, walk.code)):
            what = f"calls {quoted(call.func)} before a wait, and that may take something"
            walk.state.acquired = walk.state.acquired or walk.function.refusal(call, what)

    def _define(self, node: FunctionNode) -> None:
        walk, outer = self._walk, self._walk.function
        is_async = isinstance(node, ast.AsyncFunctionDef)
        inner = replace(outer, name=node.name, find_node=lambda: node, is_async=is_async)
        inner.receiver, self._definers[inner] = outer.receiver, walk.frames[-1]
        if not is_async:
            helpers.require_no_start_by(inner, walk.code)
        defaults = self._expressions.operands(
            filter(None, (*node.args.defaults, *node.args.kw_defaults))
        )
        value = (
            Value(holds=either(defaults).holds, target=inner) if is_async else walk.made_by(node)
        )
        self._expressions.bind(ast.Name(node.name), value, node)

    # Blocks.

    def _one_of(self, blocks: Sequence[Sequence[ast.stmt]], before: State) -> bool:
        ends = []
        for block in blocks:
            self._walk.state = before.copy()
            ends.append(self._walk.state if self._block(block) else None)
        return self._go_on_from(ends)

    def _go_on_from(self, states: Sequence[State | None]) -> bool:
        self._walk.state = (state := merged(states)) or self._walk.state
        return state is not None

    def _match(self, subject: ast.expr, cases: list[ast.match_case]) -> bool:
        part = self._expressions.part_of(self._expressions.value(subject), subject)
        for case in cases:
            for node in ast.walk(case.pattern):
                if name := getattr(node, "name", None):
                    self._expressions.bind(ast.Name(name), part, subject)
            self._expressions.operands([case.guard] if case.guard else [])
        return self._one_of([[], *(case.body for case in cases)], self._walk.state)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> bool:
        """A sequence's state grows after it is admitted, so only a batch's own stream may loop."""
        walk, expressions, item = self._walk, self._expressions, Value()
        with ExitStack() as inside:
            if isinstance(node, ast.AsyncFor):
                expressions.stream(node.iter)
            else:
                if isinstance(node, ast.For):
                    item = expressions.part_of(expressions.value(node.iter), node.iter)
                inside.enter_context(walk.forbidding(node, IN_A_LOOP))
            states = inside.enter_context(walk.trail())
            # The second time shows what one round leaves to the next.
            for _ in range(2):
                if isinstance(node, ast.While):
                    expressions.value(node.test)
                else:
                    if isinstance(node, ast.AsyncFor):
                        walk.wait(BATCH)
                    expressions.bind(node.target, item, node.iter)
                self._block(node.body)
                self._go_on_from(states)
        return self._one_of([[], node.orelse], walk.state)

    def _with(self, node: ast.With) -> bool:
        walk, opened = self._walk, quoted(node.items[0].context_expr).replace("{}", "{ }")
        with walk.trail() as states:
            for item in node.items:
                self._expressions.value(item.context_expr)
                if item.optional_vars:
                    made = walk.made_by(item.context_expr)
                    self._expressions.bind(item.optional_vars, made, item.context_expr)
            with walk.forbidding(node, f"holds {opened} open across {{}}"):
                self._block(node.body)
        # It may swallow an exception from any point of its block.
        return self._go_on_from(states)

    def _try(self, node: ast.Try) -> bool:
        walk, ends = self._walk, []
        with walk.trail() as anywhere, ExitStack() as with_finally:
            if node.finalbody:
                what = "has a `finally` around {}, as if it held something"
                with_finally.enter_context(walk.forbidding(node.finalbody[0], what))
            with walk.trail() as in_the_body, ExitStack() as with_handlers:
                for each in node.handlers:
                    if not allowed.passes_the_error_on(each.body, walk.code, walk.function):
                        what = "may give an ordinary answer when {} fails"
                        with_handlers.enter_context(walk.forbidding(each, what))
                has_ended = self._block(node.body)
            ends.append(walk.state if has_ended and self._block(node.orelse) else None)
            for each in node.handlers:
                self._go_on_from(in_the_body)
                if each.name:
                    self._expressions.bind(ast.Name(each.name), Value(), each)
                ends.append(walk.state if self._block(each.body) else None)
        if not node.finalbody:
            return self._go_on_from(ends)
        # The block also runs on the way out of a `return`, and so before a caller's next wait.
        returns = walk.frames[-1].returns
        self._go_on_from(anywhere)
        has_ended = self._block(node.finalbody)
        returns += [(walk.state.copy(), Value())] * bool(returns)
        return has_ended and any(ends)
