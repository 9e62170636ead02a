"""Reads a call's arguments: lines them up by parameter, and shows them to the user's functions."""

import dis
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

from serve_ext._batching.call import Call
from serve_ext._batching.keys import key_of
from serve_ext._batching.measure import Measure, amount
from serve_ext._batching.wrappers import Extras

Layout = tuple[int, tuple[str, ...]]


def invoke(handler: Callable[..., Any], calls: Sequence[Call]) -> Any:
    """Call the handler with a list for each parameter.

    The calls all have the same instance and layout.
    """
    rows, first = [call.arguments for call in calls], calls[0]
    columns = [[row[index] for row in rows] for index in range(1, len(rows[0]), 2)]
    receiver, (split, keywords) = () if first.instance is None else (first.instance,), first.layout
    if not keywords:
        return handler(*receiver, *columns)
    return handler(*receiver, *columns[:split], **dict(zip(keywords, columns[split:], strict=True)))


class Binder:
    """Matches each call's arguments to the handler's parameters, however they were spelled."""

    def __init__(
        self, handler: Callable[..., Any], as_stock: bool, extras: Extras, measure: Measure | None
    ) -> None:
        self._length_fn, self._key_fn, self._measure = extras.length_fn, extras.key_fn, measure
        # Whether a function of the user's has to see each call.
        self.inspects = bool(measure or extras.length_fn or extras.key_fn)
        self._signature = inspect.signature(handler)
        first = next(iter(self._signature.parameters), "")
        # The name of the class that the handler was written in, if it is to get an instance.
        self._owner = None
        if first in ("self", "cls") and not (as_stock and _reads_as_a_list(handler, first)):
            self._owner = handler.__qualname__.rpartition(".")[0].rpartition(".")[2]
        self._arrangement = lru_cache(maxsize=256)(self._arrange)

    def prepare(self, call: Call, largest: float) -> Hashable:
        """Bind and measure a call, and return its key."""
        if call.instance is None and self._owner:
            self._find_instance(call)
        flat, key = call.arguments, None
        if self._key_fn:
            pairs = list(zip(flat[::2], flat[1::2], strict=True))
            named = {name: value for name, value in pairs if isinstance(name, str)}
            unnamed = [value for name, value in pairs if not isinstance(name, str)]
            key = call.context.run(key_of, self._key_fn, unnamed, named)
        call.layout, order = self._arrangement(call.instance is not None, *flat[::2])
        if order:
            call.arguments = [part for index in order for part in flat[2 * index : 2 * index + 2]]
        if self._measure or self._length_fn:
            call.subject = call.arguments[1]
        if self._measure:
            call.size = self._measure.alone(call)
            if call.size > largest:
                raise self.too_large(call, largest)
        if self._length_fn:
            call.length = amount(call.context.run(self._length_fn, call.subject), "length_fn")
        return key

    @staticmethod
    def too_large(call: Call, largest: float) -> Exception:
        return RuntimeError(
            f"Size of item is greater than max_batch_size: batch_size_fn gave {call.size:g}, "
            f"and the most is {largest}. Send a smaller item, or raise max_batch_size."
        )

    def _find_instance(self, call: Call) -> None:
        """Ray misses it under another decorator, or behind `super()`, and batches it as an item."""
        if flat := call.arguments:
            classes = (flat[1] if isinstance(flat[1], type) else type(flat[1])).__mro__
            if any(each.__name__ == self._owner for each in classes):
                call.instance, call.arguments = flat[1], flat[2:]

    def _arrange(self, bound: bool, *names: object) -> tuple[Layout, tuple[int, ...] | None]:
        receiver = [None] * bound
        call = self._signature.bind(
            *receiver,
            *(index for index, name in enumerate(names) if not isinstance(name, str)),
            **{name: index for index, name in enumerate(names) if isinstance(name, str)},
        )
        positional, keywords = call.args[bound:], dict(sorted(call.kwargs.items()))
        order = (*positional, *keywords.values())
        layout = len(positional), tuple(keywords)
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
