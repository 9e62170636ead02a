"""Writes the access-log lines of one turn of the event loop together.

Each is still a record that passes every filter and formatter. Only the handlers that Serve itself
has made are wrapped, and any other record first pushes out the lines that wait.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from logging.handlers import MemoryHandler, RotatingFileHandler
from typing import Any

from serve_ext._hooks import wrap
from serve_ext._log import contained

_logger = logging.getLogger("ray.serve")
_FORMATTERS = ("ServeFormatter", "JSONFormatter")
# Serve's own mark of such a record is taken off before the file's handler sees it.
_ACCESS_LOGGERS = ("proxy_request", "_record_errors_and_metrics")
_seen: list[logging.Handler] = []
_undo = ExitStack()


def gather_while(is_ours: Callable[[], bool]) -> None:
    """Called for each request, as Serve makes new handlers when its logging is reconfigured."""
    if _logger.handlers != _seen:
        let_go()
        _seen.extend(_logger.handlers)
        with contained("gathering access-log lines"):
            for each in _seen:
                handler = each.target if type(each) is MemoryHandler else each
                is_plain = type(handler) in (logging.StreamHandler, RotatingFileHandler)
                if handler and is_plain and type(handler.formatter).__name__ in _FORMATTERS:
                    lines = Lines(handler, is_ours)
                    _undo.callback(lines.write)
                    _undo.callback(wrap(handler, "emit", lines.emit))


def let_go() -> None:
    _seen.clear()
    _undo.close()


class Lines:
    """The log lines that one handler has yet to write. The handler's own lock guards them."""

    def __init__(self, handler: Any, is_ours: Callable[[], bool]) -> None:
        self._handler, self._is_ours = handler, is_ours
        self._records: list[logging.LogRecord] = []
        self._texts: list[str] = []

    def emit(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        record, loop = args[0], asyncio._get_running_loop()
        if loop and record.funcName in _ACCESS_LOGGERS and self._is_ours():
            with contained("gathering an access-log line"):
                if not self._records:
                    loop.call_soon(self.write, context=Context())
                self._texts.append(self._handler.format(record))
                self._records.append(record)
                return None
        self.write()
        return wrapped(*args, **kwargs)

    def write(self) -> None:
        handler = self._handler
        with handler.lock:
            records, texts, self._records, self._texts = self._records, self._texts, [], []
            if records and not self._wrote(handler.terminator.join([*texts, ""])):
                # It is time to roll the file over, or it cannot be written. Its class knows how.
                for record in records:
                    type(handler).emit(handler, record)

    def _wrote(self, text: str) -> bool:
        stream, most = self._handler.stream, getattr(self._handler, "maxBytes", 0)
        try:
            if not stream or (most and stream.seek(0, 2) + len(text) >= most):
                return False
            stream.write(text)
            stream.flush()
        except (OSError, ValueError):
            return False
        return True
