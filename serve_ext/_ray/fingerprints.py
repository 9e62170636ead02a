"""Tells whether a piece of Ray's code is one with which the plugin has been verified.

A piece is a function or class whose work we redo, or on whose body we depend. Its fingerprint is a
hash of its syntax tree, without docstrings and annotations, in a form that no Python release
changes. `fingerprints.json` has those that were verified, and `make verify-ray` adds to it.
"""

import ast
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from serve_ext._hooks import Mismatch, Target

RECORD = Path(__file__).with_suffix(".json")
TRUST = "SERVE_EXT_TRUST"
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_MEANINGLESS = ("annotation", "ctx", "kind", "returns", "simple", "type_comment")


@dataclass(frozen=True)
class Piece(Target):
    """A target whose code must be one that has been verified."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"

    def resolve(self) -> Any:
        found, trusted = super().resolve(), os.environ.get(TRUST, "").split(",")
        if not ({"1", self.name} & set(trusted) or self.is_verified()):
            raise Mismatch(
                f"needs a verified {self.name}, found other code (to use it all the same, set "
                f"{TRUST}=1)"
            )
        return found

    def file(self) -> Path:
        return Path(import_module(self.module).__file__ or "")

    def is_verified(self) -> bool:
        known = recorded().get(self.name, {})
        try:
            digest = digest_of(source := self.file().read_bytes())
            # Parsing Ray's files takes long, and is not needed for one that is known as a whole.
            if any(digest in each["files"] for each in known.values()):
                return True
            return fingerprint(definition_in(source, self.path)) in known
        except (OSError, SyntaxError):
            return False


@cache
def recorded() -> dict[str, dict[str, dict[str, list[str]]]]:
    """By piece and fingerprint: the `releases` that had it, and the digests of their `files`."""
    return dict(json.loads(RECORD.read_bytes()))


@lru_cache(maxsize=32)
def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def definition_in(source: bytes, path: str) -> ast.AST | None:
    """The class or function at a path such as "Replica.initialize". Overloads come before it."""
    node: Any = _parsed(source)
    for name in path.split("."):
        body = reversed(node.body if node else ())
        node = next((n for n in body if isinstance(n, _Definition) and n.name == name), None)
    return node  # type: ignore[no-any-return]


def fingerprint(definition: ast.AST | None) -> str:
    return digest_of(" ".join(_tokens(definition)).encode())


@lru_cache(maxsize=2)
def _parsed(source: bytes) -> ast.Module:
    return ast.parse(source)


def _tokens(value: Any) -> Iterator[str]:
    """Empty fields are left out, as each Python release adds some."""
    if isinstance(value, list):
        yield "["
        for each in value:
            yield from () if _says_nothing(each) else _tokens(each)
        yield "]"
    elif isinstance(value, ast.JoinedStr):
        # Releases differ in how they split an f-string's text into constants.
        parts = (each.value if isinstance(each, ast.Constant) else each for each in value.values)
        yield "f"
        for part in parts:
            yield from map(ascii, part) if isinstance(part, str) else _tokens(part)
        yield "end"
    elif isinstance(value, ast.AST):
        yield f"({type(value).__name__}"
        for name, field in sorted(ast.iter_fields(value)):
            if name not in _MEANINGLESS and field is not None and field != []:
                yield from (name, *_tokens(field))
        yield ")"
    else:
        yield ascii(value)


def _says_nothing(node: Any) -> bool:
    """Whether it is a docstring, or any other statement that is only a constant or `pass`."""
    is_a_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_a_constant or isinstance(node, ast.Pass)
