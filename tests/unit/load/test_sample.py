"""Each form of a sample gives the same requests, however it was saved."""

import base64
import io
import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_ext._cli import _parser
from serve_ext._load import json_text, sample, target
from serve_ext._terminal import CannotRun

BODIES = [{"text": "café \u2028 x"}, "two", [3], 4.5]
FORMS = {
    "lines": "\n\n".join(json.dumps(each, ensure_ascii=False) for each in BODIES),
    "as jq writes": "\n".join(json.dumps(each, indent=2) for each in BODIES),
    "one line": json.dumps(BODIES, ensure_ascii=False),
    "indented": json.dumps(BODIES, indent="\t", ensure_ascii=False),
}
SECRET = "s3cret"


def entry(url, method="POST", status=200, **more):
    headers = {"Authorization": f"Bearer {SECRET}", ":authority": "a", "Content-Length": "9"}
    request = {"method": method, "url": url, "cookies": [{"name": "id", "value": SECRET}], **more}
    request["headers"] = [{"name": key, "value": value} for key, value in headers.items()]
    return {"request": request, "response": {"status": status}}


def har(*entries):
    log = {"version": "1.2", "pages": [{"entries": 1}], "entries": entries}
    Path("saved").write_text(json.dumps({"log": log}, indent=1))
    return "saved"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \t\n"])
@pytest.mark.parametrize("form", FORMS)
def test_json_as_people_save_it(read, form, encoding, newline):
    Path("saved").write_bytes(f"{FORMS[form]}\n".replace("\n", newline).encode(encoding))
    assert [json.loads(each.body) for each in read("saved")] == BODIES


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.lists(values, min_size=1, max_size=5), st.integers(1, 40))
def test_a_body_is_as_written_wherever_the_buffer_ends(bodies, chunk):

    texts = [json.dumps(each) for each in bodies]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK", chunk)
        text = json_text.JsonText("", io.StringIO("[\n" + ",\n".join(texts) + "]"))
        found = [text.value() for _ in text.items()]
    assert [(each.line, each.text) for each in found] == list(enumerate(texts, 2))


@pytest.mark.parametrize(
    ("name", "flag", "count", "says"),
    [
        ("a.json", None, 2, "--requests-as lines"),
        ("a.jsonl", None, 1, "--requests-as array"),
        ("a.json", "lines", 1, None),
        ("a.jsonl", "array", 2, None),
    ],
)
def test_one_array_on_one_line_can_be_read_both_ways(read, told, name, flag, count, says):
    Path(name).write_text("[1, 2]\n")
    assert len(read(name, *([f"--requests-as={flag}"] if flag else []))) == count
    assert [says in each for each in told] == [True] * bool(says)


def test_lines_that_begin_like_an_array_or_a_recording_are_lines(read, told):
    for text in "[1, 2]\n[3]\n", '{"log": "a"}\n{"log": {"b": 1}}\n':
        Path("saved").write_text(text)
        assert [each.body.decode() for each in read("saved")] == text.splitlines()
    assert not told


def test_a_pipe_is_read_too(read):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=["[1,\n2]"], daemon=True).start()
    assert [each.body for each in read("pipe")] == [b"1", b"2"]


@pytest.mark.parametrize("form", ["lines", "array", "har"])
def test_memory_does_not_grow_with_the_file(form):
    body = json.dumps(entry("/", postData={"text": "x" * 20_000}))
    joined = ("\n" if form == "lines" else ",").join([body] * 2000)
    whole = {"lines": "%s", "array": "[%s]", "har": '{"log": {"entries": [%s]}}'}[form]
    Path("saved").write_text(whole % joined)
    arguments = _parser().parse_args(["compare", "a:app", "--requests=saved"])
    tracemalloc.start()
    try:
        with sample.read(arguments, target.read("a:app", None), lambda _: None) as found:
            assert found.count == 2000
        assert tracemalloc.get_traced_memory()[1] < len(joined) / 5
    finally:
        tracemalloc.stop()


def test_a_recording_gives_its_methods_paths_headers_and_bodies(read, told):
    form = {"mimeType": "application/x-www-form-urlencoded", "params": [{"name": "a b"}]}
    binary = {"text": base64.b64encode(b"\xff").decode(), "encoding": "base64"}
    Path("apps.yaml").write_text("applications: [{import_path: 'a:app', route_prefix: /v1}]")
    name = har(
        entry(f"https://me:{SECRET}@shop.invalid/v1/find?q=1#top", "GET"),
        entry("https://shop.invalid/v1", postData={"mimeType": "text/plain", "text": "é"}),
        entry("https://shop.invalid/v1/form", postData=form),
        entry("https://shop.invalid/v1/raw", "PUT", postData=binary),
        entry("https://shop.invalid/v1/upload", bodySize=9),
        entry("https://shop.invalid/v10"),
        entry("wss://shop.invalid/v1"),
    )
    found = read(name, "--header=X-Tenant: a", app="apps.yaml")
    assert [(each.method, each.path, each.body) for each in found] == [
        ("GET", "/find?q=1", b""),
        ("POST", "", "é".encode()),
        ("POST", "/form", b"a+b="),
        ("PUT", "/raw", b"\xff"),
    ]
    assert dict(found[1].headers) == {
        "authorization": f"Bearer {SECRET}",
        "cookie": f"id={SECRET}",
        "content-type": "text/plain",
        "x-tenant": "a",
    }
    assert len(told) == 3
    assert SECRET not in f"{told} {found}"
    assert [each.path for each in read(name, "--route=/v1/raw", app="apps.yaml")] == ["/raw"]


def test_a_recorded_url_cannot_name_another_host(read):
    name = har(entry("@elsewhere.invalid/a"), entry("//elsewhere.invalid/b"), entry("http://a"))
    assert [each.path for each in read(name)] == ["/b", "/"]


def test_a_folders_files_are_sent_in_order_without_the_clutter(read):
    for name in "b.png", "a/c", ".DS_Store", "Thumbs.db", "__MACOSX/b.png":
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xff")
    Path("in/again").symlink_to(".")
    found = read("in", "--multipart=image", "--method=put", "--route=/see")
    assert [(each.origin, each.headers[0][1]) for each in found] == [
        ("file a/c", "application/octet-stream"),
        ("file b.png", "image/png"),
    ]
    assert {(each.method, each.path, each.field) for each in found} == {("PUT", "/see", "image")}
    assert read("in/b.png", "--requests-as=files")[0].body.read_bytes() == b"\xff"


@pytest.mark.parametrize(
    ("content", "flags", "says"),
    [
        (b'1\n\n{"a": 1,}\n', "", "bad, line 3: this is not JSON"),
        (b'[1,\n"caf\xe9"]\n', "", "line 2: this is not valid UTF-8"),
        (b"[" * 100_000, "", "line 1: this is not JSON"),
        (b"2024-01-02\n", "", "Extra data"),
        (b"[1,\n2", "", "line 2: this is not JSON"),
        (b"[1]\n[2]", "--requests-as=array", "after the array"),
        (b"\x89PNG", "", "--requests-as files"),
        (b" \n", "", "has no requests"),
        (b"[\n]", "", "has no requests"),
        (b"1", "--requests-as=har", "no log.entries"),
        (b'{"log": {"entries": [\n{"request": "s3cret"}]}}', "", "line 2: entry 1 is not a"),
        (b"1", "--header=s3cret", "--header number 1 is malformed"),
        (b"1", "--method=a/b", "Use a word"),
    ],
    ids=range(13),
)
def test_bad_input_is_named(read, content, flags, says):
    Path("bad").write_bytes(content)
    with pytest.raises(CannotRun, match=says) as raised:
        read("bad", *flags.split())
    assert SECRET not in str(raised.value)


def test_a_value_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_text, "MOST_BYTES", 2**21)
    Path("bad").write_text('1\n"' + "x" * 2**23)
    with pytest.raises(CannotRun, match="line 2: this value is over 2 MiB"):
        read("bad")
