"""What a misspelt key was meant to be."""

import difflib
import re
from collections.abc import Iterable

_SIMILAR_WORDS = 0.7


def snake_case(text: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", text.strip()).lower()


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.65) -> str | None:
    """The choice that `word` was most likely meant to be, whatever its case style."""
    by_plain = {_plain(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_plain(word[:100]), by_plain, n=1, cutoff=cutoff)
    return by_plain[matches[0]] if matches else None


def only_reading(key: str, choices: Iterable[str]) -> str | None:
    """The one choice that has the same words, but for typing errors and abbreviations.

    Being near is not enough to act on: `min_` is near `max_`, and `_ms` is near `_s`.
    """
    choices, words = set(choices), snake_case(key[:100]).split("_")
    found = [each for each in choices if _plain(each) == _plain(key)] or [
        each
        for each in choices
        if any(_alike(words, form.split("_")) for form in (each, each.removesuffix("_s")))
    ]
    return found[0] if len(found) == 1 else None


def _alike(words: list[str], others: list[str]) -> bool:
    def is_alike(pair: tuple[str, str]) -> bool:
        short, long = sorted(pair, key=len)
        if len(short) < 3:
            return short == long
        ratio = difflib.SequenceMatcher(None, short, long).ratio()
        return long.startswith(short) or ratio >= _SIMILAR_WORDS

    return len(words) == len(others) and all(map(is_alike, zip(words, others, strict=True)))


def _plain(text: str) -> str:
    return text.lower().replace("_", "").replace("-", "")
