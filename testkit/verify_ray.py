"""Verifies the installed Ray, and records its fingerprints. `make verify-ray` runs this."""

import argparse
import ast
import difflib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import entry_points, version
from pathlib import Path

from packaging.version import Version

from serve_ext import _activation
from serve_ext._ray import fingerprints
from serve_ext._ray.fingerprints import Piece, definition_in, digest_of, fingerprint


def users_of_pieces() -> dict[Piece, set[str]]:
    """For each piece of Ray's code: the names of the extensions and parts that need it."""
    users: dict[Piece, set[str]] = {}
    for point in entry_points(group="serve_ext.extensions"):
        extension = point.load()
        needs = {f"the {point.name} extension": extension.needs}
        for name, targets in (needs | {part.name: part.needs for part in extension.parts}).items():
            for piece in (each for each in targets if isinstance(each, Piece)):
                users.setdefault(piece, set()).add(name)
    return users


def release_of(piece: Piece) -> str:
    package = piece.module.partition(".")[0]
    return f"{package}=={version(package)}"


def text_of(piece: Piece, file: Path) -> list[str]:
    source = file.read_bytes()
    node = definition_in(source, piece.path)
    text = node and ast.get_source_segment(source.decode(), node, padded=True)
    return f"{text or ''}\n".splitlines(keepends=True)


def downloaded(release: str, downloads: Path) -> Path:
    if not (folder := downloads / release).exists():
        install = ["pip", "install", "-q", "--no-deps", "--python", sys.executable]
        uv = Path(sys.executable).with_name("uv")
        subprocess.run([uv, *install, "--target", folder, release], check=True)
    return folder


def diff(piece: Piece, downloads: Path) -> str:
    """How it differs from the newest release that is verified, which is downloaded for this."""
    known = fingerprints.recorded().get(piece.name, {}).values()
    releases = [release for each in known for release in each["releases"]]
    if not releases:
        return "No release has been verified yet.\n"
    newest = max(releases, key=lambda each: Version(each.partition("==")[2]))
    folder = downloaded(newest, downloads)
    old = text_of(piece, folder.joinpath(*piece.module.split(".")).with_suffix(".py"))
    return "".join(
        difflib.unified_diff(old, text_of(piece, piece.file()), newest, release_of(piece))
    )


def record(pieces: Iterable[Piece]) -> None:
    known = fingerprints.recorded()
    for piece in pieces:
        source = piece.file().read_bytes()
        entry = known.setdefault(piece.name, {}).setdefault(
            fingerprint(definition_in(source, piece.path)), {"files": [], "releases": []}
        )
        entry["files"] = sorted({*entry["files"], digest_of(source)})
        entry["releases"] = sorted({*entry["releases"], release_of(piece)})
    needed = sorted(piece.name for piece in users_of_pieces())
    # A line for each piece keeps the file's diffs easy to read.
    lines = [
        f'"{name}": {json.dumps(known[name], sort_keys=True)}' for name in needed if name in known
    ]
    fingerprints.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--skip", default="", help="pieces to leave unverified, with commas between"
    )
    parser.add_argument("tests", nargs="+", help="the command that must pass")
    given, users = parser.parse_args(arguments), users_of_pieces()
    changed = sorted((piece for piece in users if not piece.is_verified()), key=lambda p: p.name)
    with tempfile.TemporaryDirectory() as downloads:
        for piece in changed:
            print(f"\n=== {piece.name}, for {', '.join(sorted(users[piece]))}")
            print(diff(piece, Path(downloads)), end="", flush=True)

    # The tests' processes inherit this, and so have those parts on.
    skipped = given.skip.split(",")
    os.environ[fingerprints.TRUST] = ",".join(p.name for p in changed if p.name not in skipped)
    _activation.deactivate()
    _activation.activate()
    if subprocess.run(given.tests).returncode:
        print("The tests have failed, so nothing is recorded.")
        return 1
    # A piece that only parts which are off need has not been tested.
    off = _activation.stepped_aside
    record(
        piece for piece, names in users.items() if piece.name not in skipped and names - off.keys()
    )
    print(f"Recorded Ray {version('ray')}. Read the diffs above before you commit the record.")
    for each in off.values():
        print(f"Not recorded: {each}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
