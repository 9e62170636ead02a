"""The checker's speed, and that it grows no faster than its input."""

import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.report import Row
from serve_ext._check.files import Check
from testkit.loopback import ROOT


def _check(path: Path) -> float:
    start = time.perf_counter()
    Check().add(str(path))
    return time.perf_counter() - start


def _peak_mib(path: Path) -> float:
    tracemalloc.start()
    _check(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def checker(_cluster: object) -> Iterator[Row]:
    manifest = (ROOT / "examples" / "rayservice.yaml").read_text()
    manifests = [manifest.replace("name: search", f"name: search{n}") for n in range(2000)]
    with tempfile.TemporaryDirectory() as scratch:
        folder, small, large = (Path(scratch, name) for name in ("folder", "small", "large"))
        folder.mkdir()
        for number, text in enumerate(manifests[:1000]):
            (folder / f"{number}.yaml").write_text(text)
        small.write_text("---\n".join(manifests[:500]))
        large.write_text("---\n".join(manifests))

        start = time.perf_counter()
        for text in manifests[:1000]:
            yaml.safe_load(text)
        loading_s = time.perf_counter() - start
        case = "1,000 manifests, against only loading them with yaml.safe_load"
        yield Row(case, "s", loading_s, _check(folder), at_most=5, absolute=True)
        case = "2,000 manifests in one file, against 500"
        yield Row(case, "s", _check(small), _check(large), at_most=4.8)
        yield Row(case, "peak MiB", _peak_mib(small), _peak_mib(large), at_most=4.8)
