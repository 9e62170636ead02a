import subprocess
import sys

from testkit.loopback import ROOT


def test_mypy_accepts_the_right_uses_and_refuses_the_wrong_ones():
    files = ["tests/typed_uses.py", "examples/request_counter/request_counter.py"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", *files],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
