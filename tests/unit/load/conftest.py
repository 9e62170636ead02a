import pytest

from serve_ext._cli import _parser
from serve_ext._load import sample, target


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def told():
    return []


@pytest.fixture
def read(told):
    def requests(name, *flags, app="a:app"):
        arguments = _parser().parse_args(["compare", app, f"--requests={name}", *flags])
        with sample.read(arguments, target.read(app, arguments.route), told.append) as found:
            numbered = found.over_and_over()
            return [next(numbered)[1] for _ in range(found.count)]

    return requests
