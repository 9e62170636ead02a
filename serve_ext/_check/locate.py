"""Finds the Serve configs in a text, whatever they are wrapped in."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from serve_ext._check.source import Embedded, Source
from serve_ext._check.tree import Node, Refusal, check_as_ray_loads_it, documents
from serve_ext._core.finding import Finding
from serve_ext._core.spelling import nearest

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
_CONFIG_KEY = "serveConfigV2"
# An Anyscale service file has a name, which may come with these.
_ANYSCALE_SETTINGS = {"name", "working_dir", "env_vars", "excludes", "py_modules"}
# Any of these beside `applications` makes it such a file.
_ANYSCALE_KEYS = {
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
    # Its keys stand among those of something else, such as a Helm chart's values.
    is_guest: bool = False
    # It goes to Ray as it is, so it cannot be only a list of applications.
    is_whole: bool = False

    def is_anyscales(self, key: str) -> bool:
        """Whether a top-level key is one of an Anyscale service file, which needs only a name."""
        return key == "name" or (self.on_anyscale and key in _ANYSCALE_KEYS | _ANYSCALE_SETTINGS)

    def applications(self) -> list[Node]:
        root = self.root
        if root.get("import_path") and not root.get("applications"):
            return [root]
        return (root.get("applications") or root).items or []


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
        # KubeRay reads its own block, with a parser of its own.
        is_read_by_ray = False
        for root in documents(source.text):
            if certain or _is_config(root):
                is_read_by_ray = not certain
                yield Config(source, root, not certain and _is_anyscales(root), is_whole=certain)
            else:
                yield from _search(source, root, level)
        if is_read_by_ray:
            check_as_ray_loads_it(source.text)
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


def _is_anyscales(root: Node) -> bool:
    keys = (root.entries or {}).keys()
    is_named_service = "name" in keys and len(keys & _ANYSCALE_SETTINGS) > 1
    return "applications" in keys and (is_named_service or bool(keys & _ANYSCALE_KEYS))


def _is_surely_an_application(node: Node) -> bool:
    """Other tools have an `import_path` too."""
    keys = (node.entries or {}).keys()
    is_bare = keys <= {"import_path", "name", "args"}
    return "import_path" in keys and (is_bare or len(keys & _APPLICATION_KEYS) > 1)


def _is_application(node: Node) -> bool:
    return bool((node.entries or {}).keys() & _APPLICATION_KEYS)


def _is_config(root: Node) -> bool:
    if root.items is not None:
        return any(map(_is_surely_an_application, root.items))
    keys = (root.entries or {}).keys()
    if "kind" in keys or "ray_serve_config" in keys or "serveConfigV2" in keys:
        return False
    # Other tools have a list of "applications" too, and ours may be misspelt.
    for key, (_, value) in (root.entries or {}).items():
        if listed := [item for item in value.items or () if item.get("import_path")]:
            is_ours = key == "apps" or nearest(key, ["applications"]) or keys & _SERVE_KEYS
            if is_ours or any(
                len({*(item.entries or ())} & _APPLICATION_KEYS) > 1 for item in listed
            ):
                return True
    applications = root.get("applications")
    if applications and any(map(_is_application, [applications, *applications.children()])):
        return True
    return _is_surely_an_application(root) or bool(keys & _SERVE_KEYS and applications)


def _search(source: Source, root: Node, level: int) -> Iterator[Config | Finding]:
    pending, seen = [(root, "")], set()
    while pending:
        node, key = pending.pop()
        if id(node) in seen:
            continue
        if (kind := node.get("kind")) and kind.text == "RayService":
            yield from filter(None, map(source.located, _never_read(node)))
        if key == "ray_serve_config" or _is_config_key(key):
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
            yield Config(source, node, is_guest=True)
        else:
            seen.add(id(node))
            pending += reversed(list(_children(node)))


def _is_config_key(key: str) -> bool:
    """In any spelling, so that a config under a wrong one is checked all the same."""
    return key[-1:] == "2" and bool(nearest(key, [_CONFIG_KEY], cutoff=0.85))


def _never_read(service: Node) -> Iterator[Finding]:
    """Why KubeRay would never pass this RayService's config to Ray."""
    spec = service.get("spec") or service
    around = (service, spec.get("rayClusterConfig"), service.get("metadata"))
    for holder in dict.fromkeys((spec, *around)):
        for name, (key, value) in ((holder and holder.entries) or {}).items():
            if not (_is_config_key(name) or name == "applications"):
                continue
            block = spec.get(_CONFIG_KEY)
            is_empty = block is not None and not block.children() and not (block.text or "").strip()
            if name == "applications":
                if is_empty:
                    continue
                code, why = "misplaced-key", f"Put it in the block under spec.{_CONFIG_KEY}: |"
            elif holder is service or holder is not spec:
                code, why = "misplaced-key", f"It belongs directly under spec, as {_CONFIG_KEY}."
            elif name != _CONFIG_KEY:
                code, why = "unknown-key", f"It is spelt {_CONFIG_KEY}."
            elif value.text is None:
                code, why = "invalid-value", "It must be a string. Write | after the colon."
            elif is_empty:
                code, why = "invalid-value", "Its block is empty. Indent the config beneath it."
            else:
                continue
            message = f"KubeRay never reads this {name:.40}, so no config is in force. {why}"
            yield Finding(
                code, message, offset=key.offset, unfixable="it is outside the Serve config"
            )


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
