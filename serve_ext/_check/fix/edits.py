"""The edits to a YAML text that move or rename one key.

Each edit stays within a line, or begins and ends at ends of lines. So it fits the same text when
that is indented in a block, or has other line endings.
"""

from typing import Any, NamedTuple

from serve_ext._check.places import Path
from serve_ext._check.source import Edit
from serve_ext._check.tree import Node

_INDENT = 2


class Unfixable(Exception):
    """A key cannot be moved. The message completes the words "not fixed, as"."""


class Plan(NamedTuple):
    """How one key is moved."""

    edits: list[Edit]
    # The mappings that it changes.
    touched: set[int]
    # The first of the sections that it has to add, if any.
    added: str | None = None


def plan(text: str, root: Node, source: Path, target: Path) -> Plan:
    holder, _ = _follow(root, source[:-1])
    home, missing = _follow(root, target[:-1])
    key, _ = entry = (holder.entries or {})[source[-1]]
    if entry not in holder.own_entries() or key.is_shared:
        raise Unfixable("it comes from a shared anchor")
    if not missing and target[-1] in (home.entries or {}):
        raise Unfixable(f"{target[-1]} is set there already, and that value is in force")
    quote = key.style or ""
    name = f"{quote}{target[-1]}{quote}"
    if holder is home and not missing:
        return Plan([Edit(key.offset, key.end, name)], {id(holder)})

    end = key.end + len(text[key.end : key.value_span[1]].rstrip())
    comment = "" if holder.is_flow else text[end : _line_end(text, end)]
    written = name + text[key.end : end]
    sections = [f"{quote}{each}{quote}" for each in missing]
    if home.is_flow:
        if "\n" in written:
            raise Unfixable("its value has several lines, and its place is written in braces")
        edits = [
            _removal(text, holder, key, end, comment.strip()),
            _in_braces(home, sections, written),
        ]
    else:
        lines = _reindented(text, key, written + comment, home, sections)
        at = _line_end(text, _last_end(text, home, source, target, missing))
        edits = [_removal(text, holder, key, end), Edit(at, at, lines)]
        if holder is home:
            edits = [Edit(key.offset, at, lines.lstrip())]
    return Plan(edits, {id(holder), id(home)}, missing[0] if missing else None)


def _follow(node: Node, path: Path) -> tuple[Node, list[Any]]:
    """The last mapping on the path that exists, and the keys beyond it."""
    for depth, step in enumerate((*path, None)):
        if node.is_shared:
            raise Unfixable("that would edit a shared anchor, and so change its other uses too")
        if isinstance(step, int) and node.items:
            node = node.items[step]
        elif node.entries is None:
            raise Unfixable(f"{path[depth - 1]} is set, and is not a mapping")
        elif step not in node.entries:
            return node, list(path[depth:])
        elif node.entries[step] not in node.own_entries():
            raise Unfixable("that would edit a shared anchor, and so change its other uses too")
        else:
            node = node.entries[step][1]
    raise AssertionError


def _removal(text: str, holder: Node, key: Node, end: int, comment: str = "") -> Edit:
    """A `comment` is one that stays behind."""
    keys = [each for each, _ in holder.own_entries()]
    index, is_alone = keys.index(key), len(holder.entries or ()) == 1
    if holder.is_flow:
        if index + 1 < len(keys):
            span = key.offset, keys[index + 1].offset
        else:
            span = keys[index - 1].value_span[1] if index else key.offset, end
        if "#" in text[span[0] : key.offset] + text[end : span[1]]:
            raise Unfixable("a comment stands in the way")
        return Edit(*span, "")
    start, line_end = _line_start(text, key.offset), _line_end(text, end)
    if is_alone:
        # Without a key, it would be null, which Ray reads differently.
        if text[:start].endswith(":\n") and "#" not in text[_line_start(text, start - 1) : start]:
            return Edit(start - 1, line_end, f" {{}}  {comment}".rstrip())
        return Edit(key.offset, line_end, f"{{}}  {comment}".rstrip())
    if comment:
        return Edit(key.offset, line_end, comment)
    if start and not text[start : key.offset].strip():
        return Edit(start - 1, line_end, "")
    # It is on the first line, or after a list's dash. The next line moves up into its place.
    following = len(text) - len(text[line_end:].removeprefix("\n").lstrip(" "))
    return Edit(key.offset, following, "")


def _in_braces(home: Node, sections: list[str], written: str) -> Edit:
    for section in reversed(sections):
        written = f"{section}: {{{written}}}"
    if entries := home.own_entries():
        at = entries[-1][0].value_span[1]
        return Edit(at, at, f", {written}")
    at = home.opening_end
    return Edit(at, at, written + (", " if home.entries else ""))


def _reindented(text: str, key: Node, written: str, home: Node, sections: list[str]) -> str:
    """The new lines, each after its line break."""
    entries = home.own_entries()
    column = _column(text, entries[0][0].offset if entries else home.opening_end)
    lines = [f"{' ' * (column + _INDENT * depth)}{each}:" for depth, each in enumerate(sections)]
    column += _INDENT * len(sections)
    shift = column - _column(text, key.offset)
    first, *rest = written.split("\n")
    for line in rest:
        indent = len(line) - len(line.lstrip(" "))
        first += "\n" + (" " * max(0, indent + shift) + line[indent:] if line else "")
    return "".join(f"\n{line}" for line in [*lines, " " * column + first])


def _last_end(text: str, home: Node, source: Path, target: Path, missing: list[Any]) -> int:
    """Where the entry ends that the key is to follow: the one that it was in, or else the last."""
    depth = len(target) - 1 - len(missing)
    is_inside = source[:depth] == target[:depth]
    end = (home.entries or {})[source[depth]][0].value_span[1] if is_inside else home.end
    while text[end - 1].isspace():
        end -= 1
    return end


def _line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _line_end(text: str, offset: int) -> int:
    return len(text) if (end := text.find("\n", offset)) < 0 else end


def _column(text: str, offset: int) -> int:
    return offset - _line_start(text, offset)
