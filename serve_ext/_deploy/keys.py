"""What to say about a key that its section of a Serve config does not have."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from serve_ext._core.finding import Finding
from serve_ext._core.settings import KEY, SECTIONS
from serve_ext._core.spelling import nearest, only_reading, snake_case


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
    # Whether other keys have a meaning too, as those of plugins have in a runtime_env.
    is_open: bool = False
    # What is in force where a key is absent, as far as Ray's models say.
    defaults: Mapping[str, Any] = field(default_factory=dict)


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
# The removed keys whose values mean the same in another place.
_MOVED = {
    ("deployment", "route_prefix"): ("application", "route_prefix"),
    ("http_options", "location"): ("config", "proxy_location"),
}
# Outside any section, this key used to be the HTTP proxy's.
_FORMER_HOMES = {"port": "http_options"}
_BATCH_KEYS = ("max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches", "batch_size_fn")
_VERSION = re.compile(r"[=<>~!^]*\s*v?\d[\w.*+!,<>=~ -]*|\*|latest|")
# Our own keys, by the way to them from the router's config.
_OURS = {
    KEY: ("request_router_kwargs",),
    **dict.fromkeys(SECTIONS, ("request_router_kwargs", KEY)),
}


def explain(schema: Schema, name: str, key: Any, value: Any) -> Finding | None:
    """None if the section is open, and the key does not look like one of Ray's."""
    section = schema.sections[name]
    shown = (
        key if isinstance(key, str) and re.fullmatch(r"[\w.-]{1,80}", key) else reprlib.repr(key)
    )
    is_refused = section.strict or key in section.refused
    if is_refused:
        effect = f"Ray {schema.ray_version} rejects it."
    else:
        is_simple = isinstance(value, int | float | str)
        subject = reprlib.repr(value) if is_simple else "its value"
        effect = f"Ray {schema.ray_version} ignores it, so {subject} is not in force."

    def finding(code: str, message: str, *reading: str, guess: str | None = None) -> Finding:
        return Finding(code, message, suggestion=guess, reading=reading, is_refused=is_refused)

    snake = snake_case(str(key))
    if advice := _REMOVED.get((name, snake)):
        message = f"{shown} {section.place} was removed. {effect} {advice}"
        return finding("removed-key", message, *_MOVED.get((name, snake), ()))
    if successor := _RENAMED.get(snake):
        home, reading = _home(schema, name, successor)
        where = "" if successor in section.keys else f" {home}"
        message = f"{shown} was removed. {effect} Use {successor}{where}."
        return finding("removed-key", message, *reading)
    every_key = {key for each in schema.sections.values() for key in each.keys}
    by_content = _by_content(schema, name, value)
    if snake in every_key or snake in _BATCH_KEYS or (snake in _OURS and not by_content):
        meant: str | None = snake
    else:
        meant = only_reading(snake, section.keys) or only_reading(snake, every_key)
    if meant and meant not in section.keys and (meant == snake or not section.is_open):
        home, reading = _home(schema, name, meant)
        if home:
            spelled = "" if meant == key else f", as {meant}"
            message = (
                f"{shown} belongs {home}, not {section.place}. {effect} Move it there{spelled}."
            )
            return finding("misplaced-key", message, *reading)
    reading = (name, meant) if meant and meant in section.keys else ()
    if section.is_open and not reading:
        if not _is_a_requirement(key, value):
            return None
        advice = "If it is a package, put it in the list under pip."
        return finding("unknown-key", f"{shown} is not a key {section.place}. {effect} {advice}")
    if guess := reading[1] if reading else by_content or nearest(snake, sorted(section.keys)):
        advice = f"Did you mean {guess}?"
    else:
        advice = f"Delete it, or use one of: {', '.join(sorted(section.keys))}."
    message = f"{shown} is not a key {section.place}. {effect} {advice}"
    return finding("unknown-key", message, *reading, guess=guess)


def no_reconfigure(name: str) -> Finding:
    return Finding(
        "invalid-value",
        f"{name} has a user_config but no reconfigure method, so its replicas fail to start. "
        "Make it a class with reconfigure(self, config), or remove the user_config.",
    )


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
                yield from filter(None, [explain(schema, name, key, value)])


def _is_a_requirement(key: Any, value: Any) -> bool:
    """A package has a version or nothing beside it, where a plugin has its settings."""
    if re.search(r"[=<>~\[]", str(key)) or value is None or type(value) is float:
        return not str(key).startswith("_")
    return isinstance(value, str) and bool(_VERSION.fullmatch(value))


def _by_content(schema: Schema, name: str, value: Any) -> str | None:
    """The one subsection that has all the keys of this mapping."""
    section = schema.sections[name]
    if section.is_open or not (isinstance(value, Mapping) and value):
        return None
    fitting = [
        key
        for key, child in section.children.items()
        if value.keys() <= schema.sections[child].keys
    ]
    return fitting[0] if len(fitting) == 1 else None


def _home(schema: Schema, start: str, key: str) -> tuple[str | None, tuple[str, ...]]:
    """The nearest sections that have the key, in words, and as a reading if there is only one."""
    sections = schema.sections
    ring, seen = [start], {start, "llm_deployment"}
    while ring:
        if homes := [name for name in ring if key in sections[name].keys]:
            places = " or ".join(sections[name].place for name in homes)
            # The one that keeps its reach: a deployment's runtime_env is not meant for its app.
            homes = [name for name in homes if name in sections[start].children.values()] or homes
            homes = [name for name in homes if name == _FORMER_HOMES.get(key)] or homes
            return places, (homes[0], key) if len(homes) == 1 else ()
        children = [child for name in ring for child in sections[name].children.values()]
        parents = [name for name in sections if set(ring) & set(sections[name].children.values())]
        ring = [name for name in dict.fromkeys(children + parents) if name not in seen]
        seen.update(ring)
    if way := _OURS.get(key):
        return f"under request_router_config.{'.'.join(way)}", ("request_router_config", *way, key)
    return "on @serve.batch, in the code" if key in _BATCH_KEYS else None, ()
