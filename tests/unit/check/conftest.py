import json
from pathlib import Path

import pytest

from serve_ext._cli import main


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, path="serve.yaml"):
        if content is not None:
            Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["check", "--format", "json", *flags, path])
        return code, json.loads(capsys.readouterr().out)

    return run
