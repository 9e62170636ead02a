"""Carries edits back to a file's own bytes, and replaces the file safely."""

import difflib
import errno
import json
import os
import re
import shutil
import tempfile
from bisect import bisect_left
from contextlib import suppress

from serve_ext._check.fix.fixer import applied
from serve_ext._check.source import Edit, text_of
from serve_ext._terminal import printable

_LINE_BREAK = re.compile(r"\r\n?|\n")


def edited(data: bytes, passes: list[list[Edit]]) -> bytes:
    """The edits were made to the text without a byte-order mark, and with plain line ends."""
    text = text_of(data)
    for edits in passes:
        pairs = [match.start() - count for count, match in enumerate(re.finditer("\r\n", text))]
        in_place = []
        for start, end, new in edits:
            start, end = (offset + bisect_left(pairs, offset) for offset in (start, end))
            near = _LINE_BREAK.search(text, start) or _LINE_BREAK.search(text)
            in_place.append(Edit(start, end, new.replace("\n", near[0] if near else "\n")))
        text = applied(text, in_place)
    codec = json.detect_encoding(data)
    # Python would write a byte-order mark in this machine's order, and not in the file's.
    is_swapped = not data.startswith("".encode(codec))
    return f"\ufeff{text}".encode(f"{codec}-be") if is_swapped else text.encode(codec)


def diff(name: str, before: bytes, after: bytes) -> str:
    codec = json.detect_encoding(before).removesuffix("-sig")
    old, new = (re.findall(r".*\n|.+", data.decode(codec)) for data in (before, after))
    lines = difflib.unified_diff(old, new, printable(name), printable(name))
    return "".join(
        each if each[-1] == "\n" else f"{each}\n\\ No newline at end of file\n" for each in lines
    )


def save(path: str, before: bytes, after: bytes) -> None:
    real = os.path.realpath(path)
    status = os.stat(real)
    if not os.path.isfile(real) or not os.access(real, os.W_OK):
        raise OSError(errno.EACCES, "it is not a writable file")
    descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(real), prefix=".serve-ext-")
    keeps_the_copy = False
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(after)
            file.flush()
            os.fsync(descriptor)
        with open(real, "rb") as file:
            if file.read() != before:
                raise OSError(errno.EBUSY, "it has changed since it was read")
        if status.st_nlink > 1:
            # Replacing it would part it from its other names. If this fails, the copy is whole.
            keeps_the_copy = True
            shutil.copyfile(temporary, real)
            keeps_the_copy = False
        else:
            with suppress(OSError, AttributeError):
                os.chown(temporary, status.st_uid, status.st_gid)
            shutil.copymode(real, temporary)
            os.replace(temporary, real)
    finally:
        if not keeps_the_copy:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
