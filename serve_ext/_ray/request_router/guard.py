"""Keeps a fault of ours from failing a router's requests."""

from collections.abc import Callable
from typing import Any

from serve_ext import _log
from serve_ext._hooks import Wrapper


class Guard:
    """Runs our code in one router. If that code fails, the router goes on as stock."""

    def __init__(self, detach: Callable[[], None]) -> None:
        self.is_attached = True
        self._detach = detach

    def fail(self, error: Exception) -> None:
        _log.fault("routing a request", error)
        self._detach()

    def run(self, action: Callable[..., Any], *args: Any) -> Any:
        """Returns the action's result, or None if it has failed."""
        try:
            return action(*args)
        except Exception as error:
            self.fail(error)
            return None

    def after(self, action: Callable[[Any, Any], None]) -> Wrapper:
        """A wrapper that runs `action(args, kwargs)` once the wrapped method has returned."""

        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            self.run(action, args, kwargs)
            return result

        return wrapper
