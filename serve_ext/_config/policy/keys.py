"""What to say about a key that its section of a Serve config does not have."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_ext._finding import Finding
from serve_ext._options import KEY, nearest


@dataclass(frozen=True)
class Section:
    """One mapping of a Serve config, with the keys that it may have."""

    # Completes "It belongs ...".
    place: str
    keys: frozenset[str]
    # Keys that hold another section, or a list of them.
    children: Mapping[str, str] = field(default_factory=dict)
    # Whether Ray fails on other keys, where it usually ignores them.
    strict: bool = False
    refused: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Schema:
    """Every section of a Serve config, for one release of Ray."""

    ray_version: str
    sections: Mapping[str, Section]


_RENAMED = {
    "max_concurrent_queries": "max_ongoing_requests",
    "target_num_ongoing_requests_per_replica": "target_ongoing_requests",
}
_REMOVED = {
    ("deployment", "route_prefix"): "Set route_prefix on the application.",
    ("deployment", "import_path"): "Set import_path on the application.",
    ("deployment", "init_args"): "Pass them to .bind(), or use args on the application.",
    ("deployment", "init_kwargs"): "Pass them to .bind(), or use args on the application.",
    ("deployment", "is_driver_deployment"): "Use max_replicas_per_node: 1 with num_replicas.",
    ("deployment", "version"): "Delete it: Serve tracks versions itself.",
    ("ray_actor_options", "object_store_memory"): "Delete it, or reserve memory instead.",
    ("http_options", "location"): "Use proxy_location at the top level.",
    ("http_options", "middlewares"): "Add middleware to the FastAPI app of the ingress.",
    ("http_options", "num_cpus"): "Delete it: proxies reserve no CPU.",
}
# Settings that live in none of Ray's sections.
_ELSEWHERE = {
    **dict.fromkeys(
        ("max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches", "batch_size_fn"),
        "on @serve.batch, in the code",
    ),
    **dict.fromkeys(
        ("env_vars", "pip", "uv", "conda", "working_dir", "py_modules", "image_uri", "excludes"),
        "under runtime_env",
    ),
    KEY: "under request_router_config.request_router_kwargs",
    **dict.fromkeys(
        ("deadline", "batching", "transport", "admission"),
        f"under request_router_config.request_router_kwargs.{KEY}",
    ),
}


def explain(schema: Schema, name: str, key: Any, value: Any) -> Finding:
    section = schema.sections[name]
    shown = (
        key if isinstance(key, str) and re.fullmatch(r"[\w.-]{1,80}", key) else reprlib.repr(key)
    )
    if section.strict or key in section.refused:
        effect = f"Ray {schema.ray_version} rejects it."
    else:
        is_simple = isinstance(value, int | float | str)
        subject = reprlib.repr(value) if is_simple else "its value"
        effect = f"Ray {schema.ray_version} ignores it, so {subject} is not in force."

    snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", str(key).strip()).lower()
    if advice := _REMOVED.get((name, snake)):
        return Finding("removed-key", f"{shown} {section.place} was removed. {effect} {advice}")
    if successor := _RENAMED.get(snake):
        where = "" if successor in section.keys else f" {_home(schema, name, successor)}"
        return Finding("removed-key", f"{shown} was removed. {effect} Use {successor}{where}.")
    if snake not in section.keys and (home := _home(schema, name, snake)):
        spelled = "" if snake == key else f", as {snake}"
        return Finding(
            "misplaced-key",
            f"{shown} belongs {home}, not {section.place}. {effect} Move it there{spelled}.",
        )
    if guess := nearest(snake, sorted(section.keys)):
        advice = f"Did you mean {guess}?"
    else:
        advice = f"Delete it, or use one of: {', '.join(sorted(section.keys))}."
    message = f"{shown} is not a key {section.place}. {effect} {advice}"
    return Finding("unknown-key", message, suggestion=guess)


def stray_keys(schema: Schema, name: str, values: Any) -> Iterator[Finding]:
    """Findings in plain data, as Ray holds it at run time."""
    if isinstance(values, list):
        for each in values:
            yield from stray_keys(schema, name, each)
    elif isinstance(values, Mapping):
        section = schema.sections[name]
        for key, value in values.items():
            if key in section.children:
                yield from stray_keys(schema, section.children[key], value)
            elif key not in section.keys and not str(key).startswith("_serialized"):
                yield explain(schema, name, key, value)


def _home(schema: Schema, start: str, key: str) -> str | None:
    """The nearest sections that have the key."""
    sections = schema.sections
    ring, seen = [start], {start, "llm_deployment"}
    while ring:
        if places := [sections[name].place for name in ring if key in sections[name].keys]:
            return " or ".join(places)
        children = [child for name in ring for child in sections[name].children.values()]
        parents = [name for name in sections if set(ring) & set(sections[name].children.values())]
        ring = [name for name in dict.fromkeys(children + parents) if name not in seen]
        seen.update(ring)
    return _ELSEWHERE.get(key)
