"""The calls and statements that the reading knows to be harmless. It refuses any other."""

import ast
import re
from http import HTTPStatus

from serve_ext._deploy.reading.code import Code, Function, Imported, is_call_of, last_name

# On a request or an upload.
BODY_READERS = ("body", "form", "json", "read")
# A request leads through these to what all requests share, such as a pool.
SHARED_PARTS = ("app", "scope", "state")
# Serve goes on reading these responses after the handler has returned.
STREAMING_RESPONSES = ("EventSourceResponse", "FileResponse", "StreamingResponse")
ROUTE_DECORATORS = (
    *("api_route", "delete", "get", "head", "options", "patch", "post", "put", "route", "trace"),
    "exception_handler",
)
MARKING_DECORATORS = ("abstractmethod", "classmethod", "final", "override", "staticmethod")
# Starlette's own, apart from those that run code of the app's.
MIDDLEWARE = (
    *("CORSMiddleware", "GZipMiddleware", "HTTPSRedirectMiddleware"),
    *("SessionMiddleware", "TrustedHostMiddleware"),
)
WEB_FRAMEWORKS = ("fastapi", "starlette")

_CLOCKS = re.compile(r"(time|monotonic|perf_counter|process_time)(_ns)?|(utc)?now|default_timer")
_LOG_LEVELS = ("critical", "debug", "error", "exception", "info", "log", "warn", "warning")
_METRIC_UPDATES = ("dec", "inc", "increment", "observe", "record")


def gives_a_number(call: ast.Call, code: Code, within: Function) -> bool:
    """Whether it reads a clock, or is a builtin that gives one number."""
    match call.func:
        case ast.Attribute(loop, "time") if is_call_of(loop, "get_event_loop", "get_running_loop"):
            return True
    match code.meaning(call.func, within):
        case Imported("time" | "datetime" | "timeit", name):
            return bool(_CLOCKS.fullmatch(name))
        case Imported("builtins", name):
            return name in ("bool", "float", "int", "isinstance", "len")
    return False


def is_logging(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute) and call.func.attr in _LOG_LEVELS:
        return bool(re.search(r"(log(ger|ging)?|warnings)\b", ast.unparse(call.func.value), re.I))
    return last_name(call.func) in ("print", "print_exc")


def is_reporting(call: ast.Call) -> bool:
    """Whether it logs, prints, or updates a metric of Ray's, Prometheus' or OpenTelemetry's."""
    if is_logging(call):
        return True
    method = call.func.attr if isinstance(call.func, ast.Attribute) else None
    if method == "add":
        # A set has such a method too.
        return bool(call.args) and type(getattr(call.args[0], "value", None)) is int
    return method in _METRIC_UPDATES or (method == "set" and len(call.args) == 1)


def passes_the_error_on(block: list[ast.stmt], code: Code, within: Function) -> bool:
    """Whether an `except` block only reports, and then raises or gives an HTTP error status."""
    for statement in block:
        match statement:
            case ast.Raise():
                return True
            case ast.Return(ast.Call() as call):
                return _is_an_error_response(call, code, within)
            case ast.If(_, body, otherwise):
                ends = [passes_the_error_on(each, code, within) for each in (body, otherwise)]
                if all(ends):
                    return True
                if not all(
                    end or _only_reports(b) for end, b in zip(ends, (body, otherwise), strict=True)
                ):
                    return False
            case _ if not _only_reports([statement]):
                return False
    return False


def _only_reports(block: list[ast.stmt]) -> bool:
    return all(
        isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Pass)
        or (
            isinstance(each, ast.Expr)
            and isinstance(call := each.value, ast.Call)
            and is_reporting(call)
        )
        for each in block
    )


def _is_an_error_response(call: ast.Call, code: Code, within: Function) -> bool:
    kind = code.meaning(call.func, within)
    if not (isinstance(kind, Imported) and kind.package in WEB_FRAMEWORKS):
        return False
    given = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "status_code")]
    return kind.name.endswith("Response") and any(_status_of(each) >= 400 for each in given)


def _status_of(node: ast.expr) -> int:
    """The number behind `503`, `HTTPStatus.NOT_FOUND` or `status.HTTP_404_NOT_FOUND`, or else 0."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else 0
    if found := re.match(r"HTTP_(\d{3})_", name := last_name(node)):
        return int(found[1])
    return HTTPStatus.__members__.get(name, 0)
