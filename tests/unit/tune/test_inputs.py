"""What `serve-ext tune` is given. All of it is judged before any cluster starts."""

import json
from pathlib import Path

import pytest

from serve_ext._cli import main
from serve_ext._tune import inputs

SAMPLE = '{"text": "café \u2028 x"}\n\n"two"\n[3]\n'
APPS = """\
applications:
  - {name: a, import_path: 'a:app'}
  - {name: b, import_path: 'b:app', route_prefix: /b}
  - {name: c, import_path: 'c:app', route_prefix: null}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.jsonl").write_text(SAMPLE, encoding="utf-8")
    Path("apps.yaml").write_text(APPS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \t\n"])
def test_a_sample_as_people_save_it(encoding, newline):
    Path("saved").write_bytes(SAMPLE.rstrip().replace("\n", newline).encode(encoding))
    read = [(body.line, json.loads(body.data)) for body in inputs.bodies("saved")]
    assert read == [(1, {"text": "café \u2028 x"}), (3, "two"), (4, [3])]


@pytest.mark.parametrize(
    ("route", "name", "path"),
    [("/", "a", "/"), ("/b", "b", ""), ("/b/x?y=1", "b", "/x?y=1"), ("/bee", "a", "/bee")],
)
def test_the_route_chooses_the_application(route, name, path):
    target = inputs.target("apps.yaml", route)
    assert (target.application["name"], target.path) == (name, path)


@pytest.mark.parametrize(
    ("content", "arguments", "says"),
    [
        (b'1\n\n{"a": 1,}\n', "a:app --requests=bad", "bad, line 3, column"),
        (b'1\n"caf\xe9"\n', "a:app --requests=bad", "line 2: this is not valid UTF-8"),
        (b"[" * 100_000, "a:app --requests=bad", "line 1: this is not JSON"),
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
    ids=range(12),
)
def test_bad_input_is_named(content, arguments, says, capsys):
    Path("bad").write_bytes(content)
    usual = ["tune", "--requests=good.jsonl", "--rate=1", "--p99-ms=1", "--format=json"]
    assert main([*usual, *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert says in printed.err
    assert json.loads(printed.out)["met"] is False
