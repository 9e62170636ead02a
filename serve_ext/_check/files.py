"""Turns the command's arguments into texts, and each text into findings."""

import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from serve_ext._check import apps
from serve_ext._check.locate import locate, mentions_serve
from serve_ext._check.rules import Checker
from serve_ext._check.source import Source
from serve_ext._finding import INCOMPLETE, Finding

MAX_BYTES = 16 * 2**20
_SUFFIXES = (".yaml", ".yml", ".json")
_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


@dataclass
class Check:
    """One run of the checker: its settings, and what it has found so far."""

    ignore: frozenset[str] = frozenset()
    # Where apps are imported from. Those that configs name are built only with `build`.
    app_dir: str = "."
    build: bool = False
    skip_unrelated: bool = False

    findings: list[Finding] = field(default_factory=list)
    configs: int = 0
    # Something that the user named could not be checked.
    incomplete: bool = False

    def add(self, argument: str) -> None:
        if argument != "-" and os.path.isdir(argument):
            for path in self._walk(argument):
                self._keep(self._file(path, named=False), named=False)
        elif _IMPORT_PATH.fullmatch(argument) and not os.path.exists(argument):
            self.configs += 1
            self._keep(apps.check_import_path(argument, self.app_dir), named=True)
        else:
            self._keep(self._file(argument, named=not self.skip_unrelated), named=True)

    def _keep(self, found: Iterator[Finding | None], named: bool) -> None:
        # A fault in an anchored value is found again through each alias.
        unique = {each for each in found if each and each.code not in self.ignore}
        self.findings += sorted(unique, key=_in_reading_order)
        self.incomplete |= named and any(each.code in INCOMPLETE for each in unique)

    def _walk(self, folder: str) -> Iterator[str]:
        def unreadable(error: OSError) -> None:
            self._keep(iter([_unreadable(error.filename, error)]), named=True)

        for parent, folders, names in os.walk(folder, onerror=unreadable):
            folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
            paths = (os.path.join(parent, name) for name in sorted(names))
            yield from (p for p in paths if p.lower().endswith(_SUFFIXES) and os.path.isfile(p))

    def _file(self, path: str, named: bool) -> Iterator[Finding | None]:
        name = "<stdin>" if path == "-" else path
        try:
            with open(
                sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-"
            ) as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            yield _unreadable(name, error)
            return
        encoding = json.detect_encoding(data)
        if not named and not mentions_serve(data.decode(encoding, "replace")):
            return
        if len(data) > MAX_BYTES:
            yield Finding(
                "too-large", f"The file is over {MAX_BYTES >> 20} MiB. Split it.", file=name
            )
            return
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            message = f"This line is not valid {error.encoding.upper()}. Save the file as UTF-8."
            yield Finding("unreadable", message, file=name, line=line)
            return
        yield from self._text(Source(name, re.sub("\r\n?", "\n", text)))

    def _text(self, source: Source) -> Iterator[Finding | None]:
        for found in locate(source):
            if isinstance(found, Finding):
                yield found
                continue
            self.configs += 1
            findings = list(Checker(found).findings())
            if self.build:
                findings += apps.check_config(found, self.app_dir, findings)
            yield from map(found.source.located, findings)


def _in_reading_order(finding: Finding) -> tuple[str, int, int, str, str]:
    return finding.file, finding.line, finding.column, finding.code, finding.message


def _unreadable(name: str, error: OSError) -> Finding:
    message = f"Cannot read this: {error.strerror}. Check the path and its permissions."
    return Finding("unreadable", message, file=name)


def _is_foreign(folder: Path) -> bool:
    is_tooling = folder.name in (".git", ".tox", "node_modules")
    return is_tooling or os.path.exists(folder / "pyvenv.cfg")
