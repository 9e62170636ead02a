"""Lines up callers' arguments by parameter, however each caller spelled them."""

import dis
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from serve_ext._batching.call import Call


class Layout(NamedTuple):
    """Which parameters a call supplies. Only calls of one layout can share a batch."""

    positional: int
    keywords: tuple[str, ...]

    def columns(self, rows: Sequence[Sequence[Any]]) -> tuple[list[Any], dict[str, Any]]:
        """The handler's arguments, from the calls' flattened ones."""
        columns = [[row[index] for row in rows] for index in range(1, len(rows[0]), 2)]
        if not self.keywords:
            return columns, {}
        split = self.positional
        return columns[:split], dict(zip(self.keywords, columns[split:], strict=True))


def as_passed(call: Call) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(call.flattened_args[::2], call.flattened_args[1::2], strict=True))
    named = {name: value for name, value in pairs if isinstance(name, str)}
    return [value for name, value in pairs if not isinstance(name, str)], named


class Binder:
    """Matches each call's arguments to the handler's parameters."""

    def __init__(self, handler: Callable[..., Any], as_stock: bool) -> None:
        self._signature = inspect.signature(handler)
        first = next(iter(self._signature.parameters), "")
        # The name of the class that the handler was written in, if it is to get an instance.
        self._owner = None
        if first in ("self", "cls") and not (as_stock and _reads_as_a_list(handler, first)):
            self._owner = handler.__qualname__.rpartition(".")[0].rpartition(".")[2]
        self._arrangement = lru_cache(maxsize=256)(self._arrange)

    def find_instance(self, call: Call) -> None:
        """Ray misses it under another decorator, or behind `super()`, and batches it as an item."""
        if call.self_arg is None and self._owner and (flat := call.flattened_args):
            classes = (flat[1] if isinstance(flat[1], type) else type(flat[1])).__mro__
            if any(each.__name__ == self._owner for each in classes):
                call.self_arg, call.flattened_args = flat[1], flat[2:]

    def bind(self, call: Call) -> Layout:
        """Put the call's arguments in the order of the handler's parameters."""
        flat = call.flattened_args
        layout, order = self._arrangement(call.self_arg is not None, *flat[::2])
        if order:
            flat = [part for index in order for part in flat[2 * index : 2 * index + 2]]
        call.flattened_args = flat
        return layout

    def _arrange(self, bound: bool, *names: object) -> tuple[Layout, tuple[int, ...] | None]:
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


def _reads_as_a_list(handler: Callable[..., Any], parameter: str) -> bool:
    """A handler that has learned to live with Ray's list of instances must go on getting it."""
    steps = list(dis.get_instructions(inspect.unwrap(handler)))
    for before, step, after, next_after in zip(*(steps[at:] for at in range(4)), strict=False):
        # Python 3.13 loads two variables in one step.
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and parameter in names:
            is_indexed = next_after.opname == "BINARY_SUBSCR" or next_after.argrepr == "[]"
            is_bare = after.opname not in ("LOAD_ATTR", "LOAD_METHOD")
            is_iterated = after.opname == "GET_ITER" or before.argval in ("enumerate", "zip")
            if is_bare and (is_indexed or is_iterated):
                return True
    return False
