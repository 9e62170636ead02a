"""The checker's speed, and that it grows no faster than its input."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.report import Row
from serve_ext._check.files import Check
from testkit.cluster import program
from testkit.loopback import ROOT


def _check(path: Path) -> float:
    start = time.perf_counter()
    check = Check()
    check.add(str(path))
    check.finish()
    return time.perf_counter() - start


def _peak_mib(path: Path) -> float:
    tracemalloc.start()
    _check(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _median_s(*command: object) -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), capture_output=True, check=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(5))


def _many_files(folder: Path, count: int) -> Path:
    """A third each of manifests, plain configs and Python files."""
    manifest = (ROOT / "examples" / "rayservice.yaml").read_text()
    texts = {
        "service.yaml": manifest,
        "serve.yaml": yaml.safe_load(manifest)["spec"]["serveConfigV2"],
        "app.py": (ROOT / "examples" / "embeddings.py").read_text(),
    }
    for number, (name, text) in zip(range(count), itertools.cycle(texts.items())):
        (inner := folder / str(count) / str(number // 99)).mkdir(parents=True, exist_ok=True)
        (inner / f"n{number}_{name}").write_text(text)
    return folder / str(count)


def checker_start(_cluster: object) -> Iterator[Row]:
    command, python_s = program("serve-ext"), _median_s(sys.executable, "-c", "")
    for case, arguments in {
        "--help": ["--help"],
        "--version": ["--version"],
        "a file with no Serve config": ["check", ROOT / ".pre-commit-hooks.yaml"],
    }.items():
        case += ", against starting Python"
        yield Row(case, "s", python_s, _median_s(command, *arguments), at_most=0.3, absolute=True)
    import_s = _median_s(sys.executable, "-c", "import ray.serve.schema")
    check_s = _median_s(command, "check", ROOT / "examples" / "rayservice.yaml")
    yield Row("one config, against importing Ray's schema", "s", import_s, check_s, at_most=1.2)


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
        few, many = (_check(_many_files(Path(scratch), count)) for count in (1000, 10_000))
        yield Row("10,000 configs and Python files, against 1,000", "s", few, many, at_most=12)
        case = "2,000 manifests in one file, against 500"
        yield Row(case, "s", _check(small), _check(large), at_most=4.8)
        yield Row(case, "peak MiB", _peak_mib(small), _peak_mib(large), at_most=4.8)
