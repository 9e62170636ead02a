"""Finds stray keys and bad options in the calls of one module."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from serve_ext import _api
from serve_ext._batching import shapes
from serve_ext._check.python.names import UNKNOWN, Entries, Names
from serve_ext._check.source import Source
from serve_ext._core import settings
from serve_ext._core.finding import Finding
from serve_ext._deploy.keys import Schema, explain
from serve_ext._ray import schema as ray_schema

_CLASSES = {
    model.__name__: name
    for name, model in ray_schema.MODELS.items()
    if model and name.endswith(("config", "policy", "actors")) and name != "config"
}


def known_as(names: Names, node: ast.AST) -> str | None:
    """`serve.NAME` or `serve_ext.NAME`, by whichever of their modules it was imported."""
    match = re.fullmatch(r"(?:ray\.(serve)(?:\.\w+)?|(serve_ext))\.(\w+)", names.dotted(node) or "")
    return match and f"{match[1] or match[2]}.{match[3]}"


def section_of(names: Names, node: ast.AST) -> str | None:
    """The config section that this node builds, if it calls one of Serve's config classes."""
    node = names.follow(node)
    name = known_as(names, node.func) if isinstance(node, ast.Call) else None
    return _CLASSES.get((name or "").removeprefix("serve."))


def offset_of(source: Source, node: Any) -> int:
    # `ast` counts columns in bytes.
    before = source.lines[node.lineno - 1].encode()[: node.col_offset]
    return source.starts[int(node.lineno) - 1] + len(before.decode())


class Keys:
    """Judges the keywords of calls, and the dicts in them."""

    def __init__(self, source: Source, names: Names) -> None:
        self._source = source
        self._names = names

    def of_call(self, call: ast.Call, is_deployment: bool) -> Iterator[Finding]:
        name = known_as(self._names, call.func)
        if is_deployment:
            yield from self._section(ray_schema.load_for_python(), "deployment", call)
            yield from self._rejected("deployment", call)
        elif name in ("serve.batch", "serve_ext.batch"):
            yield from self._section(schema_with(name), "batch", call)
            yield from (
                self._sizes(call) if name == "serve_ext.batch" else self._rejected("batch", call)
            )
        elif name == "serve_ext.options":
            yield from self._ours(call)
        elif section := section_of(self._names, call):
            yield from self._section(ray_schema.load_for_python(), section, call)

    def of_a_plain_def(self, function: ast.FunctionDef) -> Iterator[Finding]:
        """Only the innermost decorator is judged, as any other may make the function async."""
        for written in function.decorator_list[-1:]:
            decorator = self._names.follow(written)
            if known_as(self._names, getattr(decorator, "func", decorator)) == "serve.batch":
                message = (
                    f"{function.name:.80} is a plain def, which @serve.batch rejects. Write async "
                    "def, or use @serve_ext.batch, which runs a plain def on a thread."
                )
                yield self._at(written, Finding("invalid-value", message))

    def _rejected(self, section: str, call: ast.Call) -> Iterator[Finding]:
        entries, values = self._entries(call), self._names.keywords(call)
        numbers = {key: value for key, value in values.items() if type(value) in (int, float)}
        scaling = entries.get("autoscaling_config")
        autoscales = scaling and (
            self._names.is_dict(scaling[1]) or section_of(self._names, scaling[1])
        )
        for key, why in ray_schema.decorator_rejections(section, numbers, bool(autoscales)):
            message = f"Ray rejects {key}: {why.rstrip('.!')}. Correct the value, or remove it."
            yield self._at(entries[key][0], Finding("invalid-value", message))

    def _section(self, schema: Schema, name: str, node: ast.AST) -> Iterator[Finding]:
        names, section = self._names, schema.sections[name]
        for key, (where, value) in self._entries(node).items():
            if key not in section.keys and not key.startswith("_"):
                if name == "batch" and key in _batch_keys():
                    message = (
                        f"{key} is not a key {section.place}. Use @serve_ext.batch, which has it."
                    )
                    yield self._at(where, Finding("misplaced-key", message))
                elif finding := explain(schema, name, key, names.value(value)):
                    yield self._at(where, finding)
            elif key == "request_router_kwargs" and names.is_dict(value):
                if ours := self._entries(value).get(settings.KEY):
                    yield from self._ours(ours[1]) if names.is_dict(ours[1]) else ()
            # A config class is judged where it is called.
            elif key in section.children and names.is_dict(value):
                yield from self._section(schema, section.children[key], value)

    def _sizes(self, call: ast.Call) -> Iterator[Finding]:
        values = self._names.keywords(call)
        if (sizes := values.get("sizes")) is not None and sizes is not UNKNOWN:
            has_size_fn = values.get("batch_size_fn") is not None
            try:
                shapes.checked(sizes, values.get("max_batch_size"), has_size_fn)
            except (TypeError, ValueError) as error:
                yield self._at(
                    self._entries(call)["sizes"][0], Finding("invalid-value", str(error))
                )

    def _ours(self, node: ast.AST) -> Iterator[Finding]:
        values = self._names.keywords(node)
        for problem in settings.problems_of_a_part(values):
            if UNKNOWN in problem.keys:
                continue
            where, inner, value = node, node, values
            for key in problem.keys:
                (where, inner), value = self._entries(inner)[key], value[key]
            if problem.is_stray_key or value is not UNKNOWN:
                yield self._at(where, problem)

    def _entries(self, node: ast.AST) -> Entries:
        return (self._names.entries(node) or ({}, False))[0]

    def _at(self, node: ast.AST, finding: Finding) -> Finding:
        return finding._replace(offset=offset_of(self._source, node))


def _batch_keys() -> frozenset[str]:
    return schema_with("serve_ext.batch").sections["batch"].keys


def schema_with(decorator: str) -> Schema:
    """Ray's schema for Python, with the parameters of this batch decorator."""
    return ray_schema.load_for_python(None if decorator == "serve.batch" else _api.batch)
