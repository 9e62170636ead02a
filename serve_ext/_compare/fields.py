"""An answer as named fields, so that two can be compared in part, and floats with a tolerance."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

# Each field's values, in order. The items of a list share their fields.
Fields = dict[str, list[Any]]
_FLOAT = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")


def of(status: int, content: bytes) -> Fields:
    fields: Fields = {"status": [status]}
    for name, value in _of_content(content):
        fields.setdefault(name, []).append(value)
    return fields


def differing(one: Fields, other: Fields, tolerance: float) -> set[str]:
    return {
        name
        for name in one.keys() | other.keys()
        if first_difference(one.get(name, []), other.get(name, []), tolerance)
    }


def first_difference(one: list[Any], other: list[Any], tolerance: float) -> tuple[Any, Any] | None:
    if len(one) != len(other):
        return one, other
    pairs = zip(one, other, strict=True)
    return next((pair for pair in pairs if not _are_alike(*pair, tolerance)), None)


def _are_alike(one: Any, other: Any, tolerance: float) -> bool:
    kinds = {type(one), type(other)}
    if kinds == {float}:
        are_nan = math.isnan(one) and math.isnan(other)
        return are_nan or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)
    return bool(one == other) and (len(kinds) == 1 or kinds == {int, float})


def _of_content(content: bytes) -> Iterator[tuple[str, Any]]:
    """JSON, or a stream of lines that are JSON or text, or else bytes."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        yield "body", f"{len(content)} bytes, SHA-256 {hashlib.sha256(content).hexdigest()[:16]}"
        return
    if (whole := _of_json(text)) is not None:
        yield from whole
        return
    for line in text.split("\n"):
        if (event := _of_json(line.removeprefix("data:"))) is not None:
            yield from event
        else:
            pieces = enumerate(_FLOAT.split(line))
            yield from (("text", float(piece) if at % 2 else piece) for at, piece in pieces)


def _of_json(text: str) -> list[tuple[str, Any]] | None:
    try:
        return list(_leaves("body", json.loads(text)))
    except (ValueError, RecursionError):
        return None


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _leaves(f"{name}.{key}", each)
    elif isinstance(value, list):
        yield f"len({name})", len(value)
        for each in value:
            yield from _leaves(f"{name}[]", each)
    else:
        yield name, value
