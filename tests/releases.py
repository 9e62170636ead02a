"""The first release, for tests in which it meets the working tree.

`data/format_1` holds the wheel of commit ccaeb07. It is never to be rebuilt.
"""

import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

(WHEEL,) = (Path(__file__).parent / "data" / "format_1").glob("*.whl")
# Ray puts the driver's folder, and so the working tree, first on a worker's path.
_GO_FIRST = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name == "serve_ext":
            sys.path.insert(0, {folder!r})

sys.meta_path.insert(0, Finder())
"""


class FirstRelease:
    def __init__(self, folder):
        self.folder = str(folder)
        with zipfile.ZipFile(WHEEL) as wheel:
            wheel.extractall(folder)
        # A process that runs this code, or has this environment, imports that release.
        self.go_first = _GO_FIRST.format(folder=self.folder)
        (folder / "sitecustomize.py").write_text(self.go_first)
        self.environment = {"PYTHONPATH": os.pathsep.join((self.folder, os.environ["PYTHONPATH"]))}

    def python(self, source, stdin=None):
        process = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            capture_output=True,
            input=stdin,
            env={**os.environ, **self.environment},
            timeout=180,
        )
        assert process.returncode == 0, process.stderr.decode()
        return process.stdout
