"""Judges each of a deployment's entry points by the rule for its kind."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from serve_ext._deploy.obstacle import Obstacle
from serve_ext._deploy.reading import batched, statements
from serve_ext._deploy.reading.code import Code, Function, NotPlain, is_call_of, last_name, quoted

# Serve calls these itself, outside the limit.
LIFECYCLE = (
    *("__del__", "__init__", "check_health", "reconfigure"),
    *("record_autoscaling_stats", "record_replica_metadata", "record_routing_stats"),
)
_INJECTED = ("BackgroundTasks", "Depends", "Security", "WebSocket")


class Verdict(NamedTuple):
    """The deployment is plain if there is no obstacle, and each of its callees batches."""

    obstacle: Obstacle | None
    # The deployments that it waits for, each with the obstacle that it is if it does not batch.
    callees: dict[str, Obstacle]


def judge(code: Code) -> Verdict:
    callees: dict[str, Obstacle] = {}
    try:
        for function in _batched_functions(code):
            batched.require_errors_out(function, code)
        for function in _entry_points(code):
            _require_nothing_injected(function)
            if function.is_async:
                callees = statements.require_plain(function, code) | callees
            else:
                _require_no_calls(function, code)
        _require_no_wait_in_a_def(code)
    except NotPlain as refusal:
        return Verdict(refusal.obstacle, {})
    return Verdict(None, callees)


def _functions(code: Code) -> list[Function]:
    methods = [each for name, each in code.methods().items() if name not in LIFECYCLE]
    return [*code.handlers, *methods]


def _entry_points(code: Code) -> Iterator[Function]:
    """Any other `def` method is nearly always a helper. If it is not, its threads stay as few."""
    calls = [*code.handlers, code.methods().get("__call__")]
    return (f for f in _functions(code) if not f.is_batched and (f.is_async or f in calls))


def _batched_functions(code: Code) -> Iterator[Function]:
    """Its own, and those of any module that its entry points lead to."""
    found = dict.fromkeys(each for each in _functions(code) if each.is_batched or each.is_async)
    pending = list(found)
    while pending:
        if (function := pending.pop(0)).is_batched:
            yield function
        for node in ast.walk(function.node):
            other = code.meaning(node, function)
            is_awaitable = isinstance(other, Function) and (other.is_batched or other.is_async)
            if is_awaitable and isinstance(other, Function) and other not in found:
                found[other] = None
                pending.append(other)


def _require_nothing_injected(function: Function) -> None:
    """FastAPI holds a dependency, such as a database's session, until the request ends."""
    for outer in function.node.args, *function.node.decorator_list:
        for node in ast.walk(outer):
            if last_name(node) in _INJECTED:
                raise function.refusal(node, f"uses {quoted(node)}, which may hold something")


def _require_no_calls(function: Function, code: Code) -> None:
    statements.require_known_decorators(function)
    for node in (each for statement in function.node.body for each in ast.walk(statement)):
        if isinstance(node, ast.Call | ast.With):
            _require_no_wait_in_a_def(code)
            called = node.func if isinstance(node, ast.Call) else node.items[0].context_expr
            raise function.refusal(node, f"is no `async def`, and calls {quoted(called)}")


def _require_no_wait_in_a_def(code: Code) -> None:
    # An overridden method may still be reached through `super()`.
    methods = (each for base in code.classes for n, each in base.items() if n not in LIFECYCLE)
    for function in filter(None, (*code.handlers, *methods)) if code.has_callees else ():
        if not (function.is_async or function.is_batched) and function.find_node():
            for node in ast.walk(function.node):
                if is_call_of(node, "remote"):
                    found = function.refusal(node, "calls another deployment from a `def`")
                    raise NotPlain(found.obstacle._replace(needs_threads=True))
