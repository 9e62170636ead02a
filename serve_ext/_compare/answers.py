"""Finds the answers that the plugin has changed. Stock Ray, run twice, is the control."""

import reprlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from serve_ext._compare import fields
from serve_ext._load.client import Answer
from serve_ext._load.request import HttpRequest

# One run keeps the answers to so many requests, so many different ones to each, and so many bytes.
_REQUESTS, _VARIANTS, _BYTES = 2000, 8, 16 * 2**20
_quoting = reprlib.Repr()
_quoting.maxstring = 80


class Recording:
    """The different answers that one run has given, by each request's place in the sample."""

    def __init__(self, only: Container[int] = range(_REQUESTS)) -> None:
        self.answers: defaultdict[int, dict[tuple[int, bytes], None]] = defaultdict(dict)
        self._only, self._bytes = only, 0

    def __call__(self, place: int, answer: Answer) -> None:
        # A failure is counted as one, and says nothing of what the answer would have been.
        is_an_answer = answer.is_rejection or not answer.has_failed
        if is_an_answer and place in self._only and self._bytes < _BYTES:
            known, said = self.answers[place], (answer.status, answer.content)
            if len(known) < _VARIANTS and said not in known:
                known[said] = None
                self._bytes += len(answer.content)


class Difference(NamedTuple):
    """One field of one answer, on stock Ray and with the plugin."""

    field: str
    stock: object
    ours: object

    def describe(self, request: HttpRequest) -> str:
        if request.is_private:
            return f"{request.origin}: it is not shown, as an answer may echo credentials."
        stock, ours = _quoting.repr(self.stock), _quoting.repr(self.ours)
        return f"{request.origin}: {self.field:.80} is {stock} on stock, and {ours} with serve_ext."


class Verdict(NamedTuple):
    """What the answers show."""

    compared: int
    # The requests of whose answers nothing was left to compare, as stock Ray varies it all.
    left_out: int
    # How many fields were left out, of any answer.
    varying_fields: int
    differences: dict[int, Difference]


def judge(
    stock: Iterable[Recording], ours: Iterable[Recording], again: Recording, tolerance: float
) -> Verdict:
    """A field that varies on stock is left out of that request's answers.

    Two stock runs can also agree by chance. So the requests that seem to differ have been sent to
    stock `again`, many times, and a field that varies only then is left out of every answer.
    """
    stock, ours = list(stock), list(ours)
    places = set.intersection(*(set(each.answers) for each in stock))
    places &= {place for each in ours for place in each.answers}
    found: dict[int, tuple[set[str], dict[str, Difference]]] = {}
    by_chance: set[str] = set()
    varying: set[str] = set()
    for place in sorted(places):
        first, *others = _fields(stock, place)
        varies = _differing(first, others, tolerance)
        by_chance |= _differing(first, _fields([again], place), tolerance) - varies
        varying |= varies
        differences = {
            name: _difference(name, first, each, tolerance)
            for each in _fields(ours, place)
            for name in sorted(fields.differing(first, each, tolerance) - varies)
        }
        found[place] = _of_content(first.keys() - varies, has_varied=bool(varies)), differences
    return _verdict(found, by_chance, len(varying | by_chance))


def _of_content(names: set[str], has_varied: bool) -> set[str]:
    """A status and the lengths of lists are no answer, if all else has varied."""
    return {n for n in names if n != "status" and not n.startswith("len(")} if has_varied else names


def _verdict(
    found: Mapping[int, tuple[set[str], dict[str, Difference]]], by_chance: set[str], varying: int
) -> Verdict:
    differences, left_out = {}, 0
    for place, (steady, differing) in found.items():
        if real := [each for name, each in differing.items() if name not in by_chance]:
            differences[place] = real[0]
        elif not _of_content(steady - by_chance, has_varied=bool(steady & by_chance)):
            left_out += 1
    return Verdict(len(found) - left_out, left_out, varying, differences)


def _fields(recordings: Iterable[Recording], place: int) -> list[fields.Fields]:
    distinct = {said: None for each in recordings for said in each.answers.get(place, ())}
    return [fields.of(*said) for said in distinct]


def _differing(first: fields.Fields, others: list[fields.Fields], tolerance: float) -> set[str]:
    return {name for each in others for name in fields.differing(first, each, tolerance)}


def _difference(
    name: str, stock: fields.Fields, ours: fields.Fields, tolerance: float
) -> Difference:
    pair = fields.first_difference(stock.get(name, []), ours.get(name, []), tolerance)
    return Difference(name, *pair or (None, None))
