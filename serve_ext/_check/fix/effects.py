"""Says what a fix changes: each setting's old and new effective value."""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

from serve_ext._check.places import Path
from serve_ext._check.tree import Node
from serve_ext._core.settings import DEFAULTS, KEY
from serve_ext._ray import schema as ray_schema


def describe(root: Node, source: Path, target: Path, added: str | None) -> str:
    node = reduce(_step, source, root)
    action = "renamed" if source[:-1] == target[:-1] else "moved"
    # A deployment's settings in YAML are laid over those of its code.
    is_overlay = "deployments" in target[:-2]
    unless = " (unless the code sets it)" if is_overlay else ""
    changes = [
        f"{_dotted(path[len(target) - 1 :])} was {_default(path)}{unless}, "
        f"and is now {_shown(value)}"
        for path, value in _settings(target, node.value())
    ]
    is_whole = is_overlay and added and target[target.index(added) - 2] == "deployments"
    note = f" The new {added} replaces the code's whole." if is_whole else ""
    return f"{action} {source[-1]} to {_dotted(target)}: {'; '.join(changes)}.{note}"


def _step(node: Node, step: Any) -> Node:
    return (node.items or [])[step] if isinstance(step, int) else (node.entries or {})[step][1]


def _settings(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    is_section = path[-1] in ray_schema.load().sections or KEY in path[-2:]
    if is_section and isinstance(value, dict) and value:
        for key, each in value.items():
            yield from _settings((*path, key), each)
    else:
        yield path, value


def _default(path: Path) -> str:
    *outer, key = (step for step in path if isinstance(step, str))
    holder = outer[-1] if outer else "config" if len(path) == 1 else "applications"
    if outer[-2:-1] == [KEY]:
        defaults = DEFAULTS.model_dump().get(holder, {})
    else:
        name = (
            "deployment" if holder == "deployment_config" else ray_schema.LISTS.get(holder, holder)
        )
        section = ray_schema.load().sections.get(name)
        defaults = section.defaults if section else {}
    return "not set" if defaults.get(key) is None else _shown(defaults[key])


def _dotted(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(
        "."
    )


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
