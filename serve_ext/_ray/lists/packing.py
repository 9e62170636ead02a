"""Serialises each item and each result alone, so that one that cannot travel fails alone.

A list's request has one argument, a `Parcel`, and is answered with a `Chunk` for each batch.
"""

from typing import Any, NamedTuple

from serve_ext._ray.bundles import codec

# What a call's arguments weigh, apart from their values.
_OVERHEAD_BYTES = 8


class Parcel(NamedTuple):
    """A list's items, as a replica gets them."""

    # One for each item: its only argument, or else a list of its positional and its named ones.
    arguments: list[Any]
    # Empty if no item has any. Otherwise, for each item: its terms as `Terms.sent` gives them, and
    # the number of the `serve_ext.map` that it belongs to.
    terms: list[Any]
    flows: list[int | None]
    # Ray counts an object reference only if it meets it while it pickles.
    references: list[Any]


class Chunk(NamedTuple):
    """The outcomes of some of a list's items, by their indexes."""

    results: dict[int, Any]
    errors: dict[int, bytes]
    dropped: list[int]
    references: list[Any]


class Packer:
    """Serialises the values of one message."""

    def __init__(self) -> None:
        self.references: list[Any] = []
        self.size = 0

    def pack(self, value: Any) -> Any:
        """The value as `codec.unpack` takes it. It no longer shares any memory with the value."""
        if (size := codec.size_if_plain(value)) is not None:
            self.size += size
            return value
        sealed = codec.serialised(value)
        self.size += sealed.size()
        self.references += sealed.references
        return sealed.copied()[:3]

    def pack_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int]:
        """Returns one call's arguments as a `Parcel` has them, and their size."""
        before = self.size - _OVERHEAD_BYTES
        if len(args) == 1 and not kwargs:
            return self.pack(args[0]), self.size - before
        named = {name: self.pack(value) for name, value in kwargs.items()}
        return [list(map(self.pack, args)), named], self.size - before


def unpack_arguments(packed: Any) -> list[Any]:
    """Returns names and values in turn, as a `Call` has them."""
    if type(packed) is not list:
        return [None, codec.unpack(packed) if type(packed) is tuple else packed]
    pairs = (*((None, each) for each in packed[0]), *packed[1].items())
    return [part for name, value in pairs for part in (name, codec.unpack(value))]
