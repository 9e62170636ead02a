"""Something that is wrong with a config: the one type for the checker, warnings and options."""

from typing import Any, NamedTuple

# Users name these codes in their files and scripts. Add to them, but never rename one.
SEVERITIES = {
    "misplaced-key": "error",
    "removed-key": "error",
    "unknown-key": "error",
    "duplicate-key": "error",
    "ignored-replicas": "error",
    "invalid-value": "error",
    "invalid-option": "error",
    "target-above-limit": "warning",
    "short-look-back": "warning",
    "batch-above-limit": "warning",
    "default-target": "warning",
    "limit-kept": "note",
    "unreadable": "error",
    "invalid-yaml": "error",
    "too-large": "error",
    "not-checkable": "warning",
    "build-failed": "error",
    "invalid-python": "error",
    "unwritable": "error",
}
# These mean that something was not checked.
INCOMPLETE = {
    "unreadable",
    "invalid-yaml",
    "too-large",
    "not-checkable",
    "build-failed",
    "invalid-python",
    "unwritable",
}


class Finding(NamedTuple):
    """One fault, with a stable code. Whoever knows more about where it is fills that in."""

    code: str
    message: str
    # The keys that lead to it, within the mapping that was judged.
    keys: tuple[Any, ...] = ()
    # True if the last of those keys is itself wrong, and not its value.
    is_stray_key: bool = False
    # The key that was probably meant.
    suggestion: str | None = None
    # The one place that a stray key can have been meant for: a section, and the keys from there.
    reading: tuple[str, ...] = ()
    # Whether Ray fails on a stray key, where it usually ignores one.
    is_refused: bool = False
    # For `--fix`: the keys and indices from the config's root to the stray key and to its place,
    # or else why it has no fix.
    move: tuple[tuple[Any, ...], tuple[Any, ...]] | None = None
    unfixable: str = ""
    # True if it is shown, but may not fail the run.
    is_advisory: bool = False
    # The deployment that it is about, if it was found by building the app.
    deployment: str | None = None
    # Where it is in the text that was parsed, which may be embedded in a file.
    offset: int = 0

    file: str = ""
    line: int = 1
    column: int = 1
    snippet: str = ""
    # Where in the snippet the column is.
    caret: int = 0

    @property
    def severity(self) -> str:
        severity = SEVERITIES[self.code]
        return "warning" if self.is_advisory and severity == "error" else severity
