"""Turns the command's arguments into texts, and each text into findings.

Ray is imported only once a Serve config has been found, as that takes seconds.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from serve_ext._check import apps
from serve_ext._check.locate import Config, locate, mentions_serve
from serve_ext._check.python.model import Module
from serve_ext._check.python.project import Project
from serve_ext._check.source import MAX_BYTES, Source, text_of, too_large, unreadable
from serve_ext._core.finding import INCOMPLETE, Finding

_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
_PYTHON_MENTION = re.compile(rb"\bserve(_ext)?\b|\.bind\(")
_NOT_EDITED = "Python files are not edited"


@dataclass
class Check:
    """One run of the checker: its settings, and what it has found so far."""

    ignore: frozenset[str] = frozenset()
    # Where apps are imported from. Those that configs name are built only with `build`.
    app_dir: str | None = None
    build: bool = False
    skip_unrelated: bool = False
    # Whether the Python files that were not named can fail the run.
    python: bool = False
    fix: Literal["write", "diff"] | None = None

    findings: list[Finding] = field(default_factory=list)
    configs: int = 0
    # Something that the user named could not be checked.
    incomplete: bool = False
    # The named files that have nothing of Serve's in them.
    unrelated: list[str] = field(default_factory=list)
    # Each with what its fix changes.
    fixed: list[tuple[Finding, str]] = field(default_factory=list)
    diffs: list[str] = field(default_factory=list)
    # By id: each Python file to report on, and whether it was named.
    _modules: dict[int, tuple[Module, bool]] = field(default_factory=dict)
    # Each with whether it was named, and what its text alone has shown.
    _configs: list[tuple[Config, bool, set[tuple[str, str]]]] = field(default_factory=list)
    _kept: set[object] = field(default_factory=set)

    @cached_property
    def _project(self) -> Project:
        return Project(self.app_dir or ".")

    def add(self, argument: str) -> None:
        if argument != "-" and os.path.isdir(argument):
            for path in self._walk(argument):
                self._add_file(path, named=False)
        elif _IMPORT_PATH.fullmatch(argument) and not os.path.exists(argument):
            self.configs += 1
            self._keep(apps.check_import_path(argument, self.app_dir or "."), named=True)
        else:
            self._add_file(argument, named=True)

    def finish(self) -> None:
        """Python comes last, as one file's findings may depend on any other."""
        if self.app_dir or self.python or self._modules:
            for each in self._configs:
                self._check_with_its_code(*each)
        modules = [module for module, _ in self._modules.values()]
        found = {id(module): list(module.findings) for module in modules}
        for module, finding in self._project.without_config(modules):
            found[id(module)].append(finding)
        for module, named in self._modules.values():
            self._keep_python(found[id(module)], named)

    def _add_file(self, path: str, named: bool) -> None:
        before = self.configs, len(self.findings)
        is_python = path.lower().endswith(".py")
        is_wanted, is_related = named and not self.skip_unrelated, False
        name = "<stdin>" if path == "-" else path
        try:
            with open(
                sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-"
            ) as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            (self._keep_python if is_python else self._keep)([unreadable(name, error)], named)
            return
        if is_python and (is_wanted or _PYTHON_MENTION.search(data)):
            module = self._project.module(path)
            self._note(module, named)
            is_related = module.uses_serve or bool(module.findings)
        elif not is_python and (is_wanted or mentions_serve(text_of(data, "replace"))):
            self._add_config_file(name, data, named)
            is_related = before != (self.configs, len(self.findings))
        if is_wanted and not is_related:
            self.unrelated.append(name)

    def _add_config_file(self, name: str, data: bytes, named: bool) -> None:
        if isinstance(source := _decoded(name, data), Finding):
            self._keep([source], named)
            return
        configs, found = self._read(source)
        findings = [finding for finding, _ in found]
        if self.fix and any(finding.move for finding in findings):
            configs, findings = self._fixed(source, data) or (configs, findings)
        self.configs += len(configs)
        for config in configs if self.build else ():
            built = apps.check_config(config, self.app_dir or ".", findings)
            findings += filter(None, map(config.source.located, built))
        self._keep(findings, named)
        if not self.build:
            said = {(each.code, each.message) for each in findings}
            self._configs += [(config, named, said) for config in configs]

    def _check_with_its_code(self, config: Config, named: bool, said: set[tuple[str, str]]) -> None:
        # Where no folder is given, the code is most likely here or beside the config.
        roots = [self.app_dir] if self.app_dir else [".", os.path.dirname(config.source.name)]
        for application in config.applications():
            modules, together = self._project.with_config(config.source, application, roots)
            for module in modules:
                self._note(module, named=False)
            new = (each for each in together if (each.code, each.message) not in said)
            self._keep_python(new, named)

    def _read(self, source: Source) -> tuple[list[Config], list[tuple[Finding, Config | None]]]:
        configs: list[Config] = []
        found: list[tuple[Finding | None, Config | None]] = []
        for each in locate(source):
            if isinstance(each, Finding):
                found.append((each, None))
                continue
            from serve_ext._check.rules import Checker

            configs.append(each)
            found += [(each.source.located(finding), each) for finding in Checker(each).findings()]
        return configs, [(f, config) for f, config in found if f and f.code not in self.ignore]

    def _fixed(self, source: Source, data: bytes) -> tuple[list[Config], list[Finding]] | None:
        """What is then in the file. None if that is as before."""
        from serve_ext._check.fix import saving
        from serve_ext._check.fix.fixer import Fixer

        fixer = Fixer(source, self._read)
        fixer.run()
        if fixer.passes:
            after = saving.edited(data, fixer.passes)
            if self.fix == "diff":
                self.diffs.append(saving.diff(source.name, data, after))
            else:
                try:
                    saving.save(source.name, data, after)
                except OSError as error:
                    message = f"Cannot fix this: {error.strerror}. See the fixes with --diff."
                    self._keep([Finding("unwritable", message, file=source.name)], named=True)
                    return None
            self.fixed += sorted(fixer.fixed, key=lambda each: _in_reading_order(each[0]))
        left = fixer.findings()
        return fixer.state.configs, list(map(fixer.as_it_was, left)) if self.fix == "diff" else left

    def _note(self, module: Module, named: bool) -> None:
        self._modules[id(module)] = module, named or self._modules.get(id(module), (0, False))[1]

    def _keep_python(self, found: Iterable[Finding], named: bool) -> None:
        is_advisory = not (named or self.python)
        self._keep(
            (
                each._replace(
                    is_advisory=is_advisory,
                    unfixable=_NOT_EDITED if each.code.endswith("-key") else "",
                )
                for each in found
            ),
            named,
        )

    def _keep(self, found: Iterable[Finding | None], named: bool) -> None:
        # A fault in an anchored value is found again through each alias.
        unique = {
            _in_reading_order(each): each for each in found if each and each.code not in self.ignore
        }
        self.findings += [unique[key] for key in sorted(unique) if key not in self._kept]
        self._kept.update(unique)
        self.incomplete |= named and any(each.code in INCOMPLETE for each in unique.values())

    def _walk(self, folder: str) -> Iterator[str]:
        def on_error(error: OSError) -> None:
            self._keep([unreadable(error.filename, error)], named=True)

        for parent, folders, names in os.walk(folder, onerror=on_error):
            folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
            paths = (os.path.join(parent, name) for name in sorted(names))
            yield from (p for p in paths if p.lower().endswith(_SUFFIXES) and os.path.isfile(p))


def _decoded(name: str, data: bytes) -> Source | Finding:
    if len(data) > MAX_BYTES:
        return too_large(name)
    try:
        return Source(name, re.sub("\r\n?", "\n", text_of(data)))
    except UnicodeDecodeError as error:
        line = text_of(data[: error.start], "replace").count("\n") + 1
        message = f"This line is not valid {error.encoding.upper()}. Save the file as UTF-8."
        return Finding("unreadable", message, file=name, line=line)


def _in_reading_order(finding: Finding) -> tuple[str, int, int, str, str]:
    return finding.file, finding.line, finding.column, finding.code, finding.message


def _is_foreign(folder: Path) -> bool:
    is_tooling = folder.name in (".git", ".tox", "node_modules", "site-packages")
    return is_tooling or os.path.exists(folder / "pyvenv.cfg")
