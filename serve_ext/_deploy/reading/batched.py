"""The one thing that is asked of a batched function: it must let a batch's error out.

Otherwise a size that fails would look like one that works.
"""

import ast

from serve_ext._deploy.reading.code import Code, Function, is_call_of, last_name, own_nodes
from serve_ext._deploy.reading.helpers import with_its_helpers

# None of these is how a batch fails.
_NOT_FAILURES = {
    *("CancelledError", "Empty", "GeneratorExit", "ImportError", "ModuleNotFoundError"),
    *("QueueEmpty", "StopAsyncIteration", "StopIteration"),
}


def require_errors_out(function: Function, code: Code) -> None:
    for each in *function.wrappers, *with_its_helpers(function, code):
        for node in ast.walk(each.node):
            if _hides_errors(node):
                raise each.refusal(node, "may turn the error of a batch into results")


def returns_exceptions(node: ast.AST) -> bool:
    """Whether it is the keyword `return_exceptions`, with any value but False."""
    is_named = isinstance(node, ast.keyword) and node.arg == "return_exceptions"
    return is_named and getattr(vars(node)["value"], "value", None) is not False


def _hides_errors(node: ast.AST) -> bool:
    if isinstance(node, ast.ExceptHandler):
        kinds = node.type.elts if isinstance(node.type, ast.Tuple) else [node.type or node]
        return _may_be_failures(kinds) and (_may_leave(node.body) or not _ends_in_raise(node.body))
    if isinstance(node, ast.Call) and is_call_of(node, "suppress"):
        return _may_be_failures(node.args)
    return returns_exceptions(node) or _may_leave(getattr(node, "finalbody", []))


def _may_be_failures(kinds: list[ast.expr] | list[ast.expr | ast.ExceptHandler]) -> bool:
    return not set(map(last_name, kinds)) <= _NOT_FAILURES


def _may_leave(block: list[ast.stmt]) -> bool:
    exits = ast.Return | ast.Break | ast.Continue | ast.Yield
    return any(isinstance(node, exits) for node in own_nodes(ast.Module(block, [])))


def _ends_in_raise(block: list[ast.stmt]) -> bool:
    if block and isinstance(last := block[-1], ast.If):
        return _ends_in_raise(last.body) and _ends_in_raise(last.orelse)
    return bool(block) and isinstance(block[-1], ast.Raise)
