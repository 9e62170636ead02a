"""What `compare` and `tune` are given. All of it is judged before any cluster starts."""

import json
from pathlib import Path

import pytest

from serve_ext._cli import main
from serve_ext._load import target

SAMPLE = '{"text": "café \u2028 x"}\n\n"two"\n[3]\n'
APPS = """\
applications:
  - {name: a, import_path: 'a:app'}
  - {name: b, import_path: 'b:app', route_prefix: /b}
  - {name: c, import_path: 'c:app', route_prefix: null}
"""


@pytest.fixture(autouse=True)
def files(folder):
    Path("good.jsonl").write_text(SAMPLE, encoding="utf-8")
    Path("apps.yaml").write_text(APPS)


@pytest.mark.parametrize(
    ("route", "name", "path"),
    [("/", "a", "/"), ("/b", "b", ""), ("/b/x?y=1", "b", "/x?y=1"), ("/bee", "a", "/bee")],
)
def test_the_route_chooses_the_application(route, name, path):
    found = target.read("apps.yaml", route)
    assert (found.application["name"], found.path) == (name, path)


@pytest.mark.parametrize(
    ("content", "arguments", "says"),
    [
        (b" \n", "a:app --requests=bad", "has no requests"),
        (b"", "a:app --requests=\x1bnone", "Cannot read \\x1bnone"),
        (b"", "none.yaml", "Cannot read none.yaml"),
        (b"a: 1\nb: [\n", "bad", "This is not valid YAML"),
        (b"kind: RayService", "bad", "no list of applications"),
        (b"", "apps.yaml", "Choose one with --route: /, /b."),
        (b"", "a:app --route=embed", "begins with a slash"),
        (b"", "a:app --plot=chart.doc", "End its name with .png"),
        (b"", "a:app --plot=none/chart.png", "Cannot write"),
    ],
    ids=range(9),
)
def test_bad_input_is_named(content, arguments, says, capsys):
    Path("bad").write_bytes(content)
    usual = ["tune", "--requests=good.jsonl", "--rate=1", "--p99-ms=1", "--format=json"]
    assert main([*usual, *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert says in printed.err
    assert json.loads(printed.out)["met"] is False
    assert main(["compare", "--requests=good.jsonl", "--format=json", *arguments.split()]) == 2
    assert json.loads(capsys.readouterr().out)["answers_differ"] is None
