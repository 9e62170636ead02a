"""Lines up callers' arguments by parameter, however each caller spelled them."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """Which parameters a call supplies. Only calls of one layout can share a batch."""

    positional: int
    keywords: tuple[str, ...]

    def columns(self, rows: Sequence[Sequence[Any]]) -> tuple[list[Any], dict[str, Any]]:
        columns = list(map(list, zip(*rows, strict=True)))
        split = self.positional
        return columns[:split], dict(zip(self.keywords, columns[split:], strict=True))


class Binder:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._signature = inspect.signature(handler)
        self.is_method = next(iter(self._signature.parameters), None) in ("self", "cls")
        self.arrange = lru_cache(maxsize=256)(self._arrange)

    def _arrange(self, bound: bool, *names: object) -> tuple[Layout, tuple[int, ...] | None]:
        """The layout of a call, and the order to put its values in if they are out of order.

        `names` has a string for each keyword argument, and anything else for a positional one.
        """
        receiver = [None] * bound
        call = self._signature.bind(
            *receiver,
            *(index for index, name in enumerate(names) if not isinstance(name, str)),
            **{name: index for index, name in enumerate(names) if isinstance(name, str)},
        )
        positional, keywords = call.args[bound:], dict(sorted(call.kwargs.items()))
        order = (*positional, *keywords.values())
        layout = Layout(len(positional), tuple(keywords))
        return layout, None if order == tuple(range(len(names))) else order
