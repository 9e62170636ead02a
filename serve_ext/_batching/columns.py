"""The arguments of a batch's handler: its `self`, if it has one, and a list for each parameter.

This module is pickled by value with the user's class, so it imports nothing of ours.
"""

from collections.abc import Callable
from typing import Any


class Columns:
    """One batch's arguments. Each column has a row for every call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Ray passes a method's instance as it is, and every other argument as a list.
        self.receiver = args[:1] if args and type(args[0]) is not list else ()
        self._positional, self._named = args[len(self.receiver) :], kwargs
        self.rows = len([*self._positional, *kwargs.values()][0])

    def each(self, change: Callable[[list[Any]], Any]) -> tuple[list[Any], dict[str, Any]]:
        """What `change` makes of each column, as positional and as keyword arguments."""
        named = {name: change(column) for name, column in self._named.items()}
        return list(map(change, self._positional)), named
