"""What a function does to the state that requests share, itself and through its `def` helpers."""

import ast
from collections.abc import Iterator

from serve_ext._deploy.reading import allowed
from serve_ext._deploy.reading.code import Code, Function, is_call_of, last_name, quoted

# These start work that goes on beside the request, or after it.
_STARTERS = (
    *("Process", "Thread", "Timer", "add_task", "call_at", "call_later", "call_soon"),
    *("call_soon_threadsafe", "create_task", "ensure_future", "gather", "run_coroutine_threadsafe"),
    *("run_in_executor", "shield", "start_soon", "submit"),
)


def member_of(node: ast.AST, within: Function) -> str | None:
    """The attribute of `self`, or the global, that an expression starts from."""
    attribute = None
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        attribute = getattr(node, "attr", None)
        node = node.func if isinstance(node, ast.Call) else node.value
    if not isinstance(node, ast.Name):
        return None
    if node.id == within.receiver:
        return attribute and f"self.{attribute}"
    return None if node.id in within.local_names else node.id


def with_its_helpers(function: Function, code: Code) -> Iterator[Function]:
    """It, and the deployment's own functions that it refers to, directly or through others."""
    found, pending = {function}, [function]
    while pending:
        yield (each := pending.pop())
        for node in ast.walk(each.node):
            helper = code.meaning(node, each)
            if isinstance(helper, Function) and not helper.is_batched and helper not in found:
                found.add(helper)
                pending.append(helper)


def members_used(helper: Function, code: Code) -> set[str]:
    found = (
        member_of(node, each)
        for each in with_its_helpers(helper, code)
        for node in ast.walk(each.node)
    )
    return set(filter(None, found))


def members_changed(helper: Function, code: Code) -> set[str]:
    """The members of `self` that a helper assigns to, or calls as a statement."""
    found = set()
    for each in with_its_helpers(helper, code):
        for node in ast.walk(each.node):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                found.add(None if allowed.is_logging(node.value) else member_of(node.value, each))
            elif isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                found.add(member_of(node, each))
    return set(filter(None, found))


def only_checks(helper: Function, code: Code) -> bool:
    """Whether it changes no member, and makes no call for its effect other than to report."""
    return not members_changed(helper, code) and not any(
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and not allowed.is_reporting(node.value)
        for each in with_its_helpers(helper, code)
        for node in ast.walk(each.node)
    )


def require_no_start(call: ast.Call, within: Function) -> None:
    if is_call_of(call, *_STARTERS, "remote") or "background" in (k.arg for k in call.keywords):
        raise within.refusal(call, f"starts other work with {quoted(call.func)}")


def require_no_start_by(helper: Function, code: Code) -> None:
    """A helper cannot wait, so whatever it starts is left running or is handed on unseen."""
    for each in with_its_helpers(helper, code):
        for node in ast.walk(each.node):
            if isinstance(node, ast.Call):
                require_no_start(node, each)
                callee = code.meaning(node.func, each)
                is_async = isinstance(callee, Function) and (callee.is_async or callee.is_batched)
                if is_async or last_name(node.func) in allowed.STREAMING_RESPONSES:
                    raise each.refusal(node, f"calls {quoted(node.func)}, and cannot wait for it")
