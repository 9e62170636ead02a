"""The public way to send a list through a batched function.

FROZEN: users' pickled classes name `map` in this module.
"""

from collections.abc import Awaitable, Callable, Iterable
from operator import length_hint
from typing import Any, Literal, overload

from serve_ext._types import Handle, Item, Result


@overload
async def map(
    fn: Handle, items: Iterable[Any], *, return_exceptions: bool = False
) -> list[Any]: ...
@overload
async def map(
    fn: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    *,
    return_exceptions: Literal[False] = False,
) -> list[Result]: ...
@overload
async def map(
    fn: Callable[[Item], Awaitable[Result]], items: Iterable[Item], *, return_exceptions: bool
) -> list[Result | Exception]: ...
async def map(fn: Any, items: Iterable[Any], *, return_exceptions: bool = False) -> list[Any]:
    """Call `fn` for each item, and return the results in order.

    Only a window of the items is in flight, and other callers share their batches.

    Args:
        fn: A batched function, a `functools.partial` of one, or a handle's method.
        items: Any iterable but a string. It is read as the window moves.
        return_exceptions: Give each item's error in its place. Otherwise the first error cancels
            the other items, and is raised with its item's index in a note.
    """
    from serve_ext._lists.adapter.callee import callee_of
    from serve_ext._lists.mapping import map_items

    if isinstance(items, str | bytes | bytearray):
        raise TypeError(
            f"serve_ext.map got one {type(items).__name__} as its items, and would map its "
            "characters. Put it in a list."
        )
    try:
        iterator = iter(items)
    except TypeError:
        raise TypeError(
            "serve_ext.map needs its items in a list or another iterable, "
            f"not of type {type(items).__name__}."
        ) from None
    return await map_items(callee_of(fn), iterator, length_hint(items), return_exceptions)
