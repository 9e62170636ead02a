"""Finds the Serve configs in a text, whatever they are wrapped in."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from serve_ext._check.source import Embedded, Source
from serve_ext._check.tree import Node, Refusal, documents
from serve_ext._finding import Finding

_MAX_EMBEDDING = 4
_HELM = re.compile(
    r"^[^#\n]*?(\{\{)[^}\n]{0,200}?"
    r"(?:\.(?:Values|Release|Chart|Files)\b|\b(?:include \"|toYaml\b))",
    re.MULTILINE,
)
_TEMPLATE = re.compile(r"^[^#\n]*?(\{\{|\{%)", re.MULTILINE)
_MENTION = re.compile(r"serveConfig|ray_serve_config|import_?path|max_ongoing_requests", re.I)
_SERVE_KEYS = {"proxy_location", "http_options", "grpc_options", "target_capacity"}
_APPLICATION_KEYS = {"import_path", "importPath", "route_prefix", "deployments", "runtime_env"}
# Any of these beside `applications` makes it an Anyscale service file.
_ANYSCALE_KEYS = {
    "name",
    "cloud",
    "cluster_env",
    "compute_config",
    "containerfile",
    "image_uri",
    "project",
    "query_auth_token_enabled",
    "ray_version",
    "requirements",
}


class Config(NamedTuple):
    """A Serve config, and the text that it was found in."""

    source: Source
    root: Node
    # Anyscale uploads a local working_dir, and has keys of its own.
    on_anyscale: bool = False


def mentions_serve(text: str) -> bool:
    return bool(_MENTION.search(text) or re.search("^applications:", text, re.MULTILINE))


def locate(source: Source, level: int = 0, certain: bool = False) -> Iterator[Config | Finding]:
    """The configs, and a finding for each part that cannot be checked.

    `certain` means that the text stands where only a Serve config can.
    """
    has_braces = "{{" in source.text or "{%" in source.text
    if has_braces and (match := _HELM.search(source.text)):
        yield from _template(source, match.start(1))
        return
    try:
        for root in documents(source.text):
            if certain or _is_config(root):
                keys = (root.entries or {}).keys()
                on_anyscale = not certain and "applications" in keys and bool(keys & _ANYSCALE_KEYS)
                yield Config(source, root, on_anyscale)
            else:
                yield from _search(source, root, level)
    except Refusal as refusal:
        match = _TEMPLATE.search(source.text) if has_braces else None
        if match and refusal.finding.code == "invalid-yaml":
            yield from _template(source, match.start(1))
        else:
            yield from _unchecked(source, refusal.finding)


def _template(source: Source, offset: int) -> Iterator[Finding]:
    message = (
        "This is an unrendered Helm or Jinja template, so it is not checkable. "
        "Render it first: helm template CHART | serve-ext check -"
    )
    return _unchecked(source, Finding("not-checkable", message, offset=offset))


def _unchecked(source: Source, why: Finding) -> Iterator[Finding]:
    if located := source.located(why):
        yield located


def _is_application(node: Node) -> bool:
    return bool((node.entries or {}).keys() & _APPLICATION_KEYS)


def _is_config(root: Node) -> bool:
    if root.items is not None:
        return any(item.get("import_path") for item in root.items)
    keys = (root.entries or {}).keys()
    if "kind" in keys or "ray_serve_config" in keys or "serveConfigV2" in keys:
        return False
    # Other tools have a list of "applications" too, and ours may be misspelt.
    lists = [value.items for value in root.children() if value.items]
    if any(item.get("import_path") for items in lists for item in items):
        return True
    applications = root.get("applications")
    if applications and any(map(_is_application, [applications, *applications.children()])):
        return True
    return "import_path" in keys or bool(keys & _SERVE_KEYS and applications)


def _search(source: Source, root: Node, level: int) -> Iterator[Config | Finding]:
    pending, seen = [(root, "")], set()
    while pending:
        node, key = pending.pop()
        if id(node) in seen:
            continue
        if key == "serveConfigV2" or key == "ray_serve_config":
            seen.add(id(node))
            if node.text is None:
                if node.children():
                    yield Config(source, node, on_anyscale=key == "ray_serve_config")
            elif isinstance(node.value(), str) and not re.fullmatch(r"\s*\$\(.*\)\s*", node.text):
                yield from locate(Embedded(source, node), level + 1, certain=True)
        elif key == "serveConfig" and (node.get("importPath") or node.get("deployments")):
            message = (
                "This is KubeRay's old serveConfig, which Ray's models do not describe, so it is "
                "not checkable. Move it to serveConfigV2."
            )
            yield from _unchecked(source, Finding("not-checkable", message, offset=node.offset))
        elif node.text is not None:
            if level < _MAX_EMBEDDING and _may_hold_config(key, node.text):
                seen.add(id(node))
                # Shell scripts and prose also mention these words, and need not be YAML.
                is_yaml = key.endswith((".yaml", ".yml", ".json", "patch", "serveConfig"))
                found = locate(Embedded(source, node), level + 1)
                yield from (each for each in found if is_yaml or isinstance(each, Config))
        elif node is not root and node.get("applications") and _is_config(node):
            seen.add(id(node))
            yield Config(source, node)
        else:
            seen.add(id(node))
            pending += reversed(list(_children(node)))


def _may_hold_config(key: str, text: str) -> bool:
    # kubectl keeps a stale copy of the whole object in that annotation.
    return (
        len(text) > 20 and not key.endswith("last-applied-configuration") and mentions_serve(text)
    )


def _children(node: Node) -> Iterator[tuple[Node, str]]:
    yield from ((item, "") for item in node.items or ())
    path = node.get("path")
    is_patch = path is not None and (path.text or "").endswith("/serveConfigV2")
    for key, (_, value) in (node.entries or {}).items():
        yield value, "serveConfigV2" if is_patch and key == "value" else key
