"""Fixes one file's text, and keeps only the edits that are seen to do just what they say."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from serve_ext._check.fix import edits
from serve_ext._check.fix.edits import Unfixable
from serve_ext._check.fix.effects import describe
from serve_ext._check.locate import Config
from serve_ext._check.places import Path
from serve_ext._check.source import Edit, Source
from serve_ext._core.finding import INCOMPLETE, Finding

# A finding, with the config that it is in, if any.
Found = tuple[Finding, Config | None]
# Gives a text's configs and findings.
Read = Callable[[Source], tuple[list[Config], list[Found]]]


class Fix(NamedTuple):
    """One key's move, as edits to the whole file."""

    finding: Finding
    config: int
    source: Path
    target: Path
    edits: list[Edit]
    touched: set[int]
    effect: str


class State(NamedTuple):
    """A text, and what the checker makes of it."""

    source: Source
    configs: list[Config]
    found: list[Found]


class Fixer:
    """Fixes in passes, as a key that has been put right may show what is wrong beneath it."""

    def __init__(self, source: Source, read: Read) -> None:
        self._read = read
        self.state = State(source, *read(source))
        # For each pass, the edits that made its text from the one before.
        self.passes: list[list[Edit]] = []
        self._original = source
        self.fixed: list[tuple[Finding, str]] = []
        self._reasons: dict[Finding, str] = {}

    def run(self) -> None:
        while self._one_pass():
            pass

    def findings(self) -> list[Finding]:
        return [
            each._replace(unfixable=self._reasons.get(each, each.unfixable))
            for each, _ in self.state.found
        ]

    def as_it_was(self, finding: Finding) -> Finding:
        """Returns the finding with its line and column in the original text.

        A moved key is located at the section that it is moved to.
        """
        offset = self.state.source.starts[finding.line - 1] + finding.column - 1
        for changes in reversed(self.passes):
            for start, end, new in changes:
                if offset >= start:
                    offset = max(offset - len(new), start) + (end - start) * (
                        offset >= start + len(new)
                    )
        line, column = self._original.place(offset)
        return finding._replace(line=line + 1, column=column + 1)

    def _one_pass(self) -> bool:
        self._reasons.clear()
        # Outer places first, so that no section is added where a stray one is about to go.
        waiting = sorted(self._fixes(), key=lambda fix: len(fix.target))
        while waiting:
            chosen, waiting = _independent(waiting)
            good, state = self._as_many_as_work([], self.state, chosen)
            if good:
                self.fixed += [(self.as_it_was(fix.finding), fix.effect) for fix in good]
                self.passes.append(sorted(edit for fix in good for edit in fix.edits))
                self.state = state
                return True
        return False

    def _fixes(self) -> Iterator[Fix]:
        indices = {id(config): index for index, config in enumerate(self.state.configs)}
        found = [(each, config) for each, config in self.state.found if each.move and config]
        claims = Counter((id(config), each.move[1]) for each, config in found if each.move)
        for finding, config in found:
            assert finding.move is not None
            source, target = finding.move
            try:
                if claims[id(config), target] > 1:
                    raise Unfixable(f"another key is meant for the same {target[-1]}")
                plan = edits.plan(config.source.text, config.root, source, target)
                if (in_file := config.source.in_file(plan.edits)) is None:
                    raise Unfixable("the config is in a quoted or folded string. Write it after |")
            except Unfixable as why:
                self._reasons[finding] = str(why)
                continue
            effect = describe(config.root, source, target, plan.added)
            yield Fix(finding, indices[id(config)], source, target, in_file, plan.touched, effect)

    def _as_many_as_work(
        self, good: list[Fix], state: State, doubtful: list[Fix]
    ) -> tuple[list[Fix], State]:
        """Tries them all at once, and then in halves."""
        try:
            return good + doubtful, self._tried(good + doubtful)
        except Unfixable as why:
            if len(doubtful) == 1:
                self._reasons[doubtful[0].finding] = str(why)
                return good, state
        half = len(doubtful) // 2
        return self._as_many_as_work(
            *self._as_many_as_work(good, state, doubtful[:half]), doubtful[half:]
        )

    def _tried(self, fixes: list[Fix]) -> State:
        before = self.state
        text = applied(before.source.text, [edit for fix in fixes for edit in fix.edits])
        source = Source(before.source.name, text)
        after = State(source, *self._read(source))
        expected = [config.root.value() for config in before.configs]
        for fix in fixes:
            with suppress(LookupError):
                _move(expected[fix.config], fix.source, fix.target)
        # By their text, as a NaN equals nothing.
        if _canonical(expected) != _canonical([config.root.value() for config in after.configs]):
            raise Unfixable("the file's layout leaves no edit that changes nothing else")
        if new := _fatal(after) - _fatal(before):
            raise Unfixable(f"it would bring another error: {next(iter(new)).rstrip('.')}")
        return after


def applied(text: str, changes: list[Edit]) -> str:
    parts, at = list[str](), 0
    for start, end, new in sorted(changes, key=lambda edit: edit[:2]):
        parts += text[at:start], new
        at = max(at, end)
    return "".join([*parts, text[at:]])


def _independent(fixes: list[Fix]) -> tuple[list[Fix], list[Fix]]:
    """Those that share no mapping and no place in the text, and the others."""
    chosen, others = [], []
    mappings: set[int] = set()
    places: set[int] = set()
    for fix in fixes:
        own = {offset for edit in fix.edits for offset in edit[:2]}
        if fix.touched & mappings or own & places:
            others.append(fix)
        else:
            chosen.append(fix)
            mappings |= fix.touched
            places |= own
    return chosen, others


def _move(data: Any, source: Path, target: Path) -> None:
    value = reduce(getitem, source[:-1], data).pop(source[-1])
    for step in target[:-1]:
        data = data[step] if isinstance(step, int) else data.setdefault(step, {})
    data[target[-1]] = value


def _canonical(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _canonical(value) for key, value in data.items()}
    return list(map(_canonical, data)) if isinstance(data, list) else repr(data)


def _fatal(state: State) -> Counter[str]:
    """The findings for which Ray or we would refuse something, where we did not before."""
    return Counter(
        each.message
        for each, _ in state.found
        if each.is_refused
        or each.code in ("invalid-value", "duplicate-key", *INCOMPLETE)
        or (each.code == "invalid-option" and not each.is_stray_key)
    )
