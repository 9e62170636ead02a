"""Requests whose bodies are files, such as images."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from serve_ext._load.request import MOST_BYTES, HttpRequest
from serve_ext._terminal import CannotRun

# Operating systems leave these in folders, as they do names that begin with a dot.
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}


def requests(name: str, path: str, field: str | None) -> Iterator[HttpRequest]:
    """One for each file in the folder and beneath it, in order of name. `name` may be one file."""
    for file in _files(Path(name).absolute()):
        origin = os.path.relpath(file, name) if os.path.isdir(name) else name
        with file.open("rb") as opened:
            if opened.seek(0, os.SEEK_END) > MOST_BYTES:
                raise CannotRun(f"{file} is over {MOST_BYTES >> 20} MiB. Leave it out.")
        kind = mimetypes.guess_type(file)[0] or "application/octet-stream"
        yield HttpRequest(f"file {origin}", file, (("content-type", kind),), path=path, field=field)


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for each in sorted(path.iterdir()):
        is_clutter = each.name.startswith(".") or each.name.lower() in _CLUTTER
        # A link to a folder may lead in a circle.
        if not is_clutter and (each.is_file() or (each.is_dir() and not each.is_symlink())):
            yield from _files(each)
