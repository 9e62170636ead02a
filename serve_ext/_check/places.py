"""Where a section stands in a config, and the way from there to a stray key's right place."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from serve_ext._check.tree import Node
from serve_ext._core.finding import Finding
from serve_ext._deploy.keys import Schema

# Keys and list indices, from the config's root.
Path = tuple[Any, ...]


class Place(NamedTuple):
    """One section of a config."""

    section: str
    node: Node
    path: Path = ()
    parent: "Place | None" = None

    def child(self, section: str, node: Node, *steps: Any) -> "Place":
        return Place(section, node, (*self.path, *steps), self)

    def upwards(self) -> Iterator["Place"]:
        yield self
        yield from self.parent.upwards() if self.parent else ()


def with_its_move(finding: Finding, schema: Schema, place: Place, key: str) -> Finding:
    if not finding.reading:
        return finding._replace(unfixable="it has no one right name and place in this file")
    home, *keys = finding.reading
    for outer in place.upwards():
        if ways := list(_ways_down(schema, outer.section, outer.node, home)):
            if len(ways) > 1 or None in ways[0]:
                break
            return finding._replace(move=((*place.path, key), (*outer.path, *ways[0], *keys)))
    return finding._replace(unfixable=f"it is not clear which {home} it is meant for")


def _ways_down(schema: Schema, section: str, node: Node | None, home: str) -> list[Path]:
    """The shortest. None stands for an index that would be a guess."""
    if section == home or (section, home) == ("llm_deployment", "deployment"):
        return [()]
    ways: list[Path] = []
    for key, child in schema.sections[section].children.items():
        inner, steps = node and node.get(key), list[Any]([key])
        if key in ("applications", "deployments", "deployment_actors"):
            # A config lists all its apps, but only some of their deployments.
            items = (inner and inner.items) or []
            inner = items[0] if key == "applications" and len(items) == 1 else None
            steps.append(0 if inner else None)
        ways += [(*steps, *way) for way in _ways_down(schema, child, inner, home)]
    return [way for way in ways if len(way) == min(map(len, ways))]
