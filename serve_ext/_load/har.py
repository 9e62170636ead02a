"""Requests that a browser or a proxy has recorded in the HTTP Archive format."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlencode, urlsplit

from serve_ext._load.json_text import JsonText
from serve_ext._load.request import HttpRequest
from serve_ext._load.target import Target
from serve_ext._terminal import CannotRun

# These were about the recorded connection, and the client writes its own.
_OF_THE_CONNECTION = re.compile(
    r":.*|host|connection|keep-alive|upgrade|te|expect|proxy-.*"
    r"|content-length|(accept|content|transfer)-encoding"
)
TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
FIELD_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_FORM = "application/x-www-form-urlencoded"


def finds_entries(text: JsonText) -> bool:
    """Moves on to the array `log.entries`, if the text has one."""
    for wanted in "log", "entries":
        if text.peek() != "{":
            return False
        for name in text.members():
            if name == wanted:
                break
            text.value()
        else:
            return False
    return text.peek() == "["


def requests(
    name: str, text: JsonText, target: Target, say: Callable[[str], None]
) -> Iterator[HttpRequest]:
    """Those for the target. No message quotes an entry, as any part of one may be a secret."""
    if not finds_entries(text):
        raise CannotRun(f"{name} has no log.entries. Give a HAR file, or drop --requests-as.")
    left_out, hosts = Counter[str](), set[object]()
    for number, _ in enumerate(text.items(), 1):
        entry = text.value()
        try:
            url = urlsplit(entry.parsed["request"]["url"])
            path = target.within(url.path or "/")
            if url.scheme not in ("http", "https", ""):
                left_out["not HTTP"] += 1
            elif path is None:
                left_out[f"not for {target.route}"] += 1
            elif (body := _body(entry.parsed["request"])) is None:
                left_out["recorded without a body"] += 1
            else:
                if len(hosts) < 2:
                    hosts.add(url.hostname)
                query = f"?{url.query}" if url.query else ""
                yield _request(f"entry {number}", entry.parsed, path + query, body)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CannotRun(
                f"{name}, line {entry.line}: entry {number} is not a request as HAR 1.2 has it. "
                "Remove that entry, or export the file again."
            ) from None
    for why, count in left_out.items():
        say(f"Left out {count} of the entries of {name}: {why}.")
    if len(hosts) > 1:
        say(f"{name} has several hosts, and all go to the app. --route keeps only one path's.")


def _request(origin: str, entry: Any, path: str, body: bytes) -> HttpRequest:
    request = entry["request"]
    pairs = ((each["name"].lower(), each["value"]) for each in request.get("headers") or ())
    headers = [pair for pair in pairs if not _OF_THE_CONNECTION.fullmatch(pair[0])]
    cookies = "; ".join(f"{each['name']}={each['value']}" for each in request.get("cookies") or ())
    # HAR has a place of its own for these two, and some tools use only that.
    apart = {"cookie": cookies, "content-type": (request.get("postData") or {}).get("mimeType")}
    headers += [(key, value) for key, value in apart.items() if value and key not in dict(headers)]
    are_sound = all(TOKEN.fullmatch(key) and FIELD_VALUE.fullmatch(value) for key, value in headers)
    if not (are_sound and TOKEN.fullmatch(request["method"])):
        raise ValueError
    status = (entry.get("response") or {}).get("status") or 0
    return HttpRequest(
        origin, body, tuple(headers), request["method"], path, status=status, is_private=True
    )


def _body(request: Any) -> bytes | None:
    """None if there was one that the recording does not have, as browsers leave uploads out."""
    posted = request.get("postData") or {}
    if text := posted.get("text"):
        return base64.b64decode(text) if posted.get("encoding") == "base64" else text.encode()
    if posted.get("params") and posted.get("mimeType", "").startswith(_FORM):
        pairs = [(each["name"], each.get("value", "")) for each in posted["params"]]
        return urlencode(pairs).encode()
    return None if posted.get("params") or (request.get("bodySize") or 0) > 0 else b""
