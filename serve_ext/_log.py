"""Messages to the user, and containment of our own faults."""

import logging
from types import TracebackType

# Serve's own logger, so that our lines land in the logs that operators already read.
_logger = logging.getLogger("ray.serve")

FAULT = "contained a fault"
faults: set[str] = set()
warned: set[str] = set()


def info(message: str) -> None:
    _logger.info("serve_ext: %s", message, stacklevel=2)


def warn(message: str) -> None:
    _logger.warning("serve_ext: %s", message, stacklevel=2)


def warn_once(message: str) -> None:
    if message not in warned:
        warned.add(message)
        _logger.warning("serve_ext: %s", message, stacklevel=2)


def fault(doing: str, error: BaseException) -> None:
    """Report a bug of ours, once for each place."""
    if doing not in faults:
        faults.add(doing)
        _logger.error("serve_ext: %s while %s; Serve carries on.", FAULT, doing, exc_info=error)


class contained:
    """Keeps an exception in the block from reaching Serve. Cancellation passes through."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        fault(self._doing, error)
        return True
