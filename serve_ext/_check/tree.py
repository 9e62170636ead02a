"""YAML as a tree that remembers positions and duplicate keys, built within fixed limits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import yaml

from serve_ext._core.finding import Finding

MAX_DEPTH = 100
MAX_NODES, MAX_ALIASED_NODES = 1_000_000, 250_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_RESOLVER = yaml.resolver.Resolver()
_PLACEHOLDER = re.compile(r"\$\{([^{}\n]{0,200})\}")
_EXPRESSION = re.compile(r"\$\{\{[^\n]{0,200}?\}\}")
_MASKED_PLACEHOLDER = re.compile(r"\$[(A-Za-z_]|\{\{[^\n]{1,200}?\}\}")
# JSON writes an emoji as two of these. Ray's parser takes them, and the fast one does not.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class Refusal(Exception):
    """Ends the parsing of a text that is broken or too large."""

    def __init__(self, code: str, message: str, offset: int) -> None:
        self.finding = Finding(code, message, offset=offset)


class Node:
    """A YAML scalar, list or mapping, with its position."""

    # The parser's events take a kilobyte each, so only what is needed of them is kept.
    __slots__ = (
        "anchored",
        "depth",
        "duplicates",
        "end",
        "entries",
        "is_flow",
        "is_shared",
        "items",
        "offset",
        "opening_end",
        "size",
        "style",
        "tag",
        "text",
        "value_span",
    )

    def __init__(self, event: Any) -> None:
        self.offset: int = event.start_mark.index
        # Where a scalar ends, or the sign that opens a list or a mapping.
        self.opening_end: int = event.end_mark.index
        self.end = self.opening_end
        # A scalar's characters, and the quote or the sign that it is written with.
        self.text: str | None = getattr(event, "value", None)
        self.style: str | None = getattr(event, "style", None)
        self.tag: str | None = event.tag
        self.is_flow: bool = getattr(event, "flow_style", False)
        self.anchored = event.anchor is not None
        # Whether an alias refers to it.
        self.is_shared = False
        # On a key: where its value is written, be that only an alias.
        self.value_span = 0, 0
        self.items: list[Node] | None = None
        # By key text: the key's node and the value's, with merge keys applied.
        self.entries: dict[str, tuple[Node, Node]] | None = None
        self.duplicates: list[tuple[Node, Node]] | None = None
        # With aliases expanded.
        self.size = self.depth = 1

    def get(self, key: str, *deeper: str) -> "Node | None":
        entry = self.entries.get(key) if self.entries else None
        return entry and (entry[1].get(*deeper) if deeper else entry[1])

    def children(self) -> list["Node"]:
        return self.items or [value for _, value in (self.entries or {}).values()]

    def has_placeholder(self) -> bool:
        is_one = self.text is not None and is_placeholder(self.text)
        return is_one or any(each.has_placeholder() for each in self.children())

    def own_entries(self) -> list[tuple["Node", "Node"]]:
        """In the order of the text, without those that a merge key brings in."""
        entries = (self.entries or {}).values()
        own = (each for each in entries if self.offset <= each[0].offset < self.end)
        return sorted(own, key=lambda entry: entry[0].offset)

    def value(self) -> Any:
        if self.entries is not None:
            return {key: value.value() for key, (_, value) in self.entries.items()}
        if self.items is not None:
            return [item.value() for item in self.items]
        is_plain = not self.style, bool(self.style)
        tag = self.tag or _RESOLVER.resolve(yaml.ScalarNode, self.text or "", is_plain)  # type: ignore[no-untyped-call,unused-ignore]
        if tag.endswith(":str"):
            return self.text
        try:
            return yaml.constructor.SafeConstructor().construct_object(
                yaml.ScalarNode(tag, self.text)
            )
        except (yaml.YAMLError, ValueError, KeyError, AttributeError):
            return self.text


class _ForgetfulLoader(yaml.SafeLoader):
    """Refuses what `yaml.safe_load` does, but keeps nothing of the values that have passed."""

    # What stands for a list or a mapping that has passed, and for any other value.
    _EMPTY: ClassVar[dict[str, yaml.Node]] = {
        _RESOLVER.DEFAULT_SEQUENCE_TAG: yaml.SequenceNode(_RESOLVER.DEFAULT_SEQUENCE_TAG, []),
        _RESOLVER.DEFAULT_MAPPING_TAG: yaml.MappingNode(_RESOLVER.DEFAULT_MAPPING_TAG, []),
    }
    _OTHER = yaml.ScalarNode(_RESOLVER.DEFAULT_SCALAR_TAG, "")

    def compose_node(self, parent: Any, index: Any) -> Any:
        node: Any = super().compose_node(parent, index)
        # A merge key, or an item of an ordered map, means something only with what is around it.
        if node.tag not in self.yaml_constructors or (parent and parent.tag not in self._EMPTY):
            return node
        self.construct_document(node)
        return self._EMPTY.get(node.tag, self._OTHER)


def is_placeholder(text: str) -> bool:
    """Whether something in it is filled in later: `${NAME}`, `$NAME`, `{{ NAME }}` or the like."""
    return ("$" in text or "{{" in text) and bool(_MASKED_PLACEHOLDER.search(text))


def check_as_ray_loads_it(text: str) -> None:
    """Ray's commands use PyYAML's Python loader, which is stricter than the fast parser.

    Call it only for a text that `documents` has found to be within the limits.
    """
    with _as_refusals(masked := _masked(text)):
        try:
            yaml.load(masked, _ForgetfulLoader)
        except (ValueError, KeyError, AttributeError, RecursionError) as error:
            raise _broken(f"a value does not fit its type ({error})", 0) from None


def documents(text: str) -> Iterator[Node]:
    """Each document's root. `${NAME}` reads as `$(NAME)`, which is legal inside braces too."""
    with _as_refusals(masked := _masked(text)):
        yield from _compose(yaml.parse(masked, Loader=_Loader))


def _masked(text: str) -> str:
    # An expression may hold any of YAML's signs. Its mask is as long, so no position moves.
    text = _EXPRESSION.sub(lambda found: f"$({'_' * (len(found[0]) - 3)})", text)
    return _SURROGATE.sub(r"\\uFFFD", _PLACEHOLDER.sub(r"$(\1)", text))


@contextmanager
def _as_refusals(masked: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        parts = (error.problem, error.context)
        # These two read as one sentence, the other way round.
        is_split = isinstance(error, yaml.composer.ComposerError)
        cause = " ".join(filter(None, parts[::-1] if is_split else parts))
        cause = cause.replace("; first occurrence second occurrence", "")
        # An unclosed quote or key is noticed late, and is better shown where it began.
        if error.context_mark and re.search("quoted scalar|simple key", error.context or ""):
            mark = error.context_mark
        raise _broken(cause, mark.index if mark else 0) from None
    except (yaml.YAMLError, UnicodeError):
        bad = yaml.reader.Reader.NON_PRINTABLE.search(masked)
        raise _broken("found a control character", bad.start() if bad else 0) from None


def _broken(cause: str, offset: int) -> Refusal:
    message = f"This is not valid YAML: {cause}. Ray cannot load it. Fix the syntax here."
    return Refusal("invalid-yaml", message, offset)


def _compose(events: Iterator[Any]) -> Iterator[Node]:
    # Not yaml.compose, which recurses without a limit and expands nothing that we could count.
    anchors: dict[str, Node] = {}
    # Each with the event that opened it, and its children so far.
    open_nodes: list[tuple[Any, list[Node]]] = []
    written = aliased = last_end = 0
    for event in events:
        kind, opening = type(event), event
        if kind is yaml.ScalarEvent:
            node = Node(event)
            node.size += len(event.value) // 100
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            open_nodes.append((event, []))
            _check_depth(len(open_nodes), event)
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            opening, children = open_nodes.pop()
            node = Node(opening)
            _close(node, children, is_mapping=kind is yaml.MappingEndEvent)
            # A block ends only where the next thing begins, which may be some comments later.
            node.end = event.end_mark.index if node.is_flow else last_end
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                cause = f"no anchor &{event.anchor} ends before this alias"
                raise _broken(cause, event.start_mark.index)
            node = anchors[event.anchor]
            node.is_shared = True
            _check_depth(len(open_nodes) + node.depth - 1, event)
            if (aliased := aliased + node.size) > MAX_ALIASED_NODES:
                message = f"Aliases expand to over {MAX_ALIASED_NODES:,} values. Use fewer of them."
                raise Refusal("too-large", message, event.start_mark.index)
        else:
            anchors.clear()
            continue
        if (written := written + 1) > MAX_NODES:
            message = f"The file has over {MAX_NODES:,} values. Split it."
            raise Refusal("too-large", message, event.start_mark.index)
        if node.anchored:
            anchors[opening.anchor] = node
        is_alias = kind is yaml.AliasEvent
        last_end = event.end_mark.index if is_alias else node.end
        if open_nodes:
            siblings = open_nodes[-1][1]
            if len(siblings) % 2 and type(open_nodes[-1][0]) is yaml.MappingStartEvent:
                siblings[-1].value_span = opening.start_mark.index, last_end
            siblings.append(node)
        else:
            yield node


def _check_depth(depth: int, event: Any) -> None:
    if depth > MAX_DEPTH:
        message = f"Nesting is over {MAX_DEPTH} levels deep. Flatten it."
        raise Refusal("too-large", message, event.start_mark.index)


def _close(node: Node, children: list[Node], is_mapping: bool) -> None:
    for child in children:
        node.size += child.size
        if child.depth >= node.depth:
            node.depth = child.depth + 1
    if not is_mapping:
        node.items = children
        return
    merged: dict[str, tuple[Node, Node]] = {}
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = key.text
        if name is None:
            raise _broken("a mapping or list is used as a key", key.offset)
        if name == "<<" and not key.style:
            for source in reversed([value] if value.items is None else value.items):
                if source.entries is None:
                    raise _broken("<< can merge only mappings", key.offset)
                merged.update(source.entries)
            continue
        if name in own:
            node.duplicates = node.duplicates or []
            node.duplicates.append((key, own[name][1]))
        own[name] = (key, value)
    node.entries = {**merged, **own} if merged else own
