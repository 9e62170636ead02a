"""Which answers count as changed by the plugin."""

import json
import random

import pytest

from serve_ext._compare.answers import Recording, judge
from serve_ext._load.client import Answer
from serve_ext._load.request import HttpRequest

REQUEST = HttpRequest("line 1", b"", ())


def recorded(answers):
    recording = Recording()
    for place, answer in answers:
        status, said = answer if isinstance(answer, tuple) else (200, answer)
        content = said if isinstance(said, bytes) else json.dumps(said).encode()
        recording(place, Answer(REQUEST, status, content, 0, 0))
    return recording


def verdict(stock, ours, requests=1):
    """Each side is a function of the request's place. The suspects are asked again, as for real."""

    def run(side, places=range(requests)):
        return recorded((place, side(place)) for place in places)

    runs = [run(stock), run(stock)], [run(ours)]
    suspects = [*judge(*runs, Recording(), 1e-4).differences][:32]
    return judge(*runs, run(stock, suspects * 8), 1e-4)


@pytest.mark.parametrize(
    ("stock", "ours", "field"),
    [
        ({"a": [0.5, 1e9], "b": 1}, {"b": 1.0, "a": [0.50001, 1.00001e9]}, None),
        (float("nan"), float("nan"), None),
        (b"score=0.50000\n", b"score=0.50001\n", None),
        (b'data: {"p": 0.5}\n\ndata: [DONE]', b'data: {"p": 0.50001}\n\ndata: [DONE]', None),
        ({"a": [0.5]}, {"a": [0.501]}, "body.a[]"),
        (10**9, 10**9 + 1, "body"),
        (1, True, "body"),
        ([[1], [2, 3]], [[1, 2], [3]], "len(body[])"),
        ({"a": 1}, {"a": 1, "b": None}, "body.b"),
        (b'data: "a"\ndata: "b"', b'data: "b"\ndata: "a"', "body"),
        (b"\xff\x00", b"\xff\x01", "body"),
        ("a", (404, "a"), "status"),
    ],
)
def test_what_differs(stock, ours, field):
    found = verdict(lambda _: stock, lambda _: ours)
    assert [each.field for each in found.differences.values()] == [field] * bool(field)
    assert found.compared == 1


def test_a_failure_is_no_answer():
    assert verdict(lambda _: "a", lambda _: (503, "busy"))[::3] == (0, {})


def test_a_field_that_varies_on_stock_hides_no_other():
    chance = random.Random(0)

    def side(wrong):
        return lambda place: {"id": chance.random(), "label": place + (place in wrong)}

    found = verdict(side(()), side({3, 7}), 50)
    assert (list(found.differences), found.compared, found.varying_fields) == ([3, 7], 50, 1)


def test_requests_whose_answers_vary_hide_no_other():
    chance = random.Random(0)

    def side(wrong):
        return lambda place: chance.random() if place % 2 else place + (place in wrong)

    found = verdict(side(()), side({4}), 50)
    assert (list(found.differences), found.compared, found.left_out) == ([4], 25, 25)


@pytest.mark.parametrize("share", [0.5, 0.1, 0.02])
@pytest.mark.parametrize("seed", range(5))
def test_stock_runs_that_agree_by_chance_accuse_nobody(share, seed):
    chance = random.Random(seed)

    def coin(_):
        return chance.random() < share

    assert not verdict(coin, coin, 2000).differences


def test_the_difference_of_a_private_request_is_not_shown():
    (found,) = verdict(lambda _: {"s3cret": 1}, lambda _: {"s3cret": 2}).differences.values()
    assert found.describe(REQUEST) == "line 1: body.s3cret is 1 on stock, and 2 with serve_ext."
    assert "s3cret" not in found.describe(REQUEST._replace(is_private=True))
